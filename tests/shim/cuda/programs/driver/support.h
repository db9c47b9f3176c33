// What the driver's scenarios share.

#pragma once

#include <cuda.h>
#include <unistd.h>

#include <atomic>
#include <vector>

#include "tests/shim/cuda/programs/scenarios.h"

namespace scenarios {

inline CUcontext UsePrimaryContext(int device = 0) {
  CUcontext context = nullptr;
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxSetCurrent(context));
  return context;
}

inline void RequireTwoDevices() {
  int count = 0;
  OK(cuInit(0));
  OK(cuDeviceGetCount(&count));
  if (count < 2) Skip("needs two GPUs");
}

inline void RequireAttribute(CUdevice_attribute attribute, const char* reason) {
  int value = 0;
  OK(cuInit(0));
  if (cuDeviceGetAttribute(&value, attribute, 0) != CUDA_SUCCESS || value == 0) Skip(reason);
}

inline void RequirePeers() {
  RequireTwoDevices();
  int can_reach = 0;
  OK(cuDeviceCanAccessPeer(&can_reach, 1, 0));
  if (can_reach == 0) Skip("needs two GPUs with peer access");
}

inline CUstream NewStream() {
  CUstream stream = nullptr;
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

inline CUdeviceptr Allocate(size_t size) {
  CUdeviceptr block = 0;
  OK(cuMemAlloc(&block, size));
  return block;
}

inline CUdeviceptr AllocateOn(CUstream stream, size_t size) {
  CUdeviceptr block = 0;
  OK(cuMemAllocAsync(&block, size, stream));
  return block;
}

inline CUmemoryPool DefaultPool(int device = 0) {
  CUmemoryPool pool = nullptr;
  OK(cuDeviceGetDefaultMemPool(&pool, device));
  return pool;
}

inline CUmemLocation OnDevice(int device) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device;
  return location;
}

inline size_t FreeBytes() {
  size_t free = 0;
  size_t total = 0;
  OK(cuMemGetInfo(&free, &total));
  return free;
}

inline std::vector<char> Read(CUdeviceptr block, size_t size, CUstream stream = nullptr) {
  std::vector<char> bytes(size);
  OK(cuMemcpyDtoHAsync(bytes.data(), block, size, stream));
  OK(cuStreamSynchronize(stream));
  return bytes;
}

inline void ExpectUsable(CUdeviceptr block, CUstream stream = nullptr) {
  OK(cuMemsetD8Async(block, 42, 64, stream));
  CHECK(Read(block, 64, stream) == std::vector<char>(64, 42));
}

// Leaves one stream's idle memory in the way of another, which tempts an allocator to record and
// to poll events.
inline void TemptToMark() {
  for (size_t size = 10 * kMiB; size <= 80 * kMiB; size *= 2) {
    CUstream stream = NewStream();
    const CUdeviceptr block = AllocateOn(stream, size);
    OK(cuMemsetD8Async(block, 1, 512, stream));
    OK(cuMemGetAddressRange(nullptr, nullptr, block + 512));
    OK(cuMemFreeAsync(block, stream));
    FreeBytes();
  }
}

// The function that a program built for that version of CUDA calls.
template <typename... Parameters>
auto Abi(const char* name, int version) {
  void* function = nullptr;
  OK(cuGetProcAddress(name, &function, version, 0, nullptr));
  CHECK(function != nullptr);
  return reinterpret_cast<CUresult (*)(Parameters...)>(function);
}

inline void ExpectFreeToWait() {
  std::atomic<bool> finished = false;
  const CUdeviceptr block = Allocate(kMiB);
  const auto finish_slowly = [](void* flag) {
    usleep(10'000);
    *static_cast<std::atomic<bool>*>(flag) = true;
  };
  OK(cuLaunchHostFunc(NewStream(), finish_slowly, &finished));
  OK(cuMemFree(block));
  CHECK(finished);
}

}  // namespace scenarios
