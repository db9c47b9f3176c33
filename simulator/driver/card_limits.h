// A card's limits, from the CUDA programming guide. The constants are those of compute capability
// 8.0, whichever the card has.

#pragma once

#include "simulator/machine/machine.h"

namespace gpusim {

inline constexpr int kMultiprocessors = 108;
inline constexpr int kWarpSize = 32;
inline constexpr int kMaxThreadsPerBlock = 1024;
inline constexpr int kMaxThreadsPerMultiprocessor = 2048;
inline constexpr int kMaxBlocksPerMultiprocessor = 32;
inline constexpr int kSharedBytesPerBlock = 48 << 10;
inline constexpr int kReservedSharedBytesPerBlock = 1 << 10;
inline constexpr int kMaxBlockDepth = 64;
inline constexpr int kMaxGridWidth = 0x7fffffff;
inline constexpr int kMaxGridHeight = 0xffff;  // And depth.
inline constexpr int kMaxPitch = 0x7fffffff;
inline constexpr int kGreatestStreamPriority = -5;

inline int ComputeCapability() { return Machine::Current()->config().compute_capability; }

// Compilers choose their tiles by these two.
inline int SharedBytesPerMultiprocessor() {
  switch (ComputeCapability()) {
    case 70:
      return 96 << 10;
    case 75:
      return 64 << 10;
    case 80:
      return 164 << 10;
    case 90:
    case 100:
      return 228 << 10;
    default:
      return 100 << 10;
  }
}

inline int SharedBytesPerBlockOptIn() {
  return SharedBytesPerMultiprocessor() -
         (ComputeCapability() < 80 ? 0 : kReservedSharedBytesPerBlock);
}

}  // namespace gpusim
