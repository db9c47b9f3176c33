// Keeps a stream of a real GPU busy, with a kernel that touches no device memory.

#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <new>

namespace contract {

// Its kernel and its flag last as long as the context in which Load was called.
class Spinner {
 public:
  CUresult Load() {
    CUmodule module = nullptr;
    void* pinned = nullptr;
    CUresult result = cuModuleLoadData(&module, kKernel);
    if (result == CUDA_SUCCESS) result = cuModuleGetFunction(&kernel_, module, "spin");
    if (result == CUDA_SUCCESS) result = cuMemAllocHost(&pinned, sizeof(*stop_));
    if (result == CUDA_SUCCESS) stop_ = new (pinned) std::atomic<uint32_t>(0);
    return result;
  }

  // Queues one thread that spins for `longest`, or until Stop.
  CUresult Start(CUstream stream, std::chrono::nanoseconds longest) {
    *stop_ = 0;
    int64_t nanoseconds = longest.count();
    std::array<void*, 2> arguments = {&nanoseconds, static_cast<void*>(&stop_)};
    return cuLaunchKernel(kernel_, 1, 1, 1, 1, 1, 1, 0, stream, arguments.data(), nullptr);
  }
  void Stop() { *stop_ = 1; }

 private:
  // PTX, which the driver compiles for whichever GPU it has.
  static constexpr const char* kKernel = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds, .param .u64 flag) {
  .reg .u64 deadline, now, address;
  .reg .u32 stop;
  .reg .pred goes_on;
  ld.param.u64 deadline, [nanoseconds];
  ld.param.u64 address, [flag];
  mov.u64 now, %globaltimer;
  add.u64 deadline, deadline, now;
again:
  ld.volatile.u32 stop, [address];
  mov.u64 now, %globaltimer;
  setp.lt.u64 goes_on, now, deadline;
  setp.eq.and.u32 goes_on, stop, 0, goes_on;
  @goes_on bra again;
  ret;
})";

  CUfunction kernel_ = nullptr;
  std::atomic<uint32_t>* stop_ = nullptr;
};

}  // namespace contract
