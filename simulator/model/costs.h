// What the calls that take or give back device memory would cost. They are added up, not slept.

#pragma once

#include <chrono>

namespace gpusim {

// For each handle, whatever its size: figures published for an H100.
inline constexpr std::chrono::nanoseconds kCreateCost(12'000);
inline constexpr std::chrono::nanoseconds kMapCost(500);
inline constexpr std::chrono::nanoseconds kSetAccessCost(77'000);
inline constexpr std::chrono::nanoseconds kUnmapCost(37'000);
inline constexpr std::chrono::nanoseconds kReleaseCost(39'000);

// For a cuMemAlloc or cuMemFree that changes what is taken of the device: the same work as for one
// handle. Small blocks that share their 2 MiB with others cost nothing.
inline constexpr std::chrono::nanoseconds kAllocateCost = kCreateCost + kMapCost + kSetAccessCost;
inline constexpr std::chrono::nanoseconds kFreeCost = kUnmapCost + kReleaseCost;

}  // namespace gpusim
