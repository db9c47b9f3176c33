// Contexts, threads and processes that come and go.

#include <sys/wait.h>

#include <thread>

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

// XLA frees on a callback thread.
void AThreadWithNoContextCanFree() {
  UsePrimaryContext();
  CUstream stream = nullptr;
  CUdeviceptr block = 0;
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  OK(cuMemAllocAsync(&block, kMiB, stream));
  std::thread([&] {
    OK(cuMemFreeAsync(block, stream));
    CUcontext current = nullptr;
    OK(cuCtxGetCurrent(&current));
    CHECK(current == nullptr);
  }).join();
}

// Stream 0 of one context is not stream 0 of another.
void ContextsKeepApart() {
  OK(cuInit(0));
  for (int round = 0; round < 4; ++round) {
    CUcontext context = nullptr;
    CUdeviceptr block = 0;
    OK(cuCtxCreate(&context, nullptr, 0, 0));
    OK(cuMemAllocAsync(&block, kMiB, nullptr));
    OK(cuMemsetD8Async(block, round, kMiB, nullptr));
    OK(cuMemFreeAsync(block, nullptr));
    OK(cuMemAlloc(&block, kMiB));
    if (round >= 2) OK(cuCtxDestroy(context));
  }
}

void AThreadWithNoContextAllocatesOnlyOnAStream() {
  UsePrimaryContext();
  CUstream stream = NewStream();
  CUdeviceptr block = 0;
  std::thread([&] {
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuMemAlloc(&block, kMiB));
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuMemAllocAsync(&block, kMiB, nullptr));
    block = AllocateOn(stream, kMiB);
    CUcontext current = nullptr;
    OK(cuCtxGetCurrent(&current));
    CHECK(current == nullptr);
  }).join();
  ExpectUsable(block, stream);
}

bool IsActive(int device) {
  unsigned flags = 0;
  int active = 0;
  OK(cuDevicePrimaryCtxGetState(device, &flags, &active));
  return active != 0;
}

void AnUnusedDeviceGetsNoContext() {
  RequireTwoDevices();
  UsePrimaryContext(1);
  CUstream stream = NewStream();
  const CUdeviceptr block = AllocateOn(stream, 40 * kMiB);
  std::thread([&] { OK(cuMemFreeAsync(block, stream)); }).join();
  OK(cuMemFree(Allocate(80 * kMiB)));
  CUdeviceptr refused = 0;
  GIVES(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&refused, FreeBytes() + 1024 * kMiB));
  size_t total = 0;
  for (const int device : {0, 1}) {
    OK(cuDeviceTotalMem(&total, device));
    OK(cuMemPoolTrimTo(DefaultPool(device), 0));
  }
  OK(cuDevicePrimaryCtxReset(0));
  OK(cuDevicePrimaryCtxRelease(1));
  CHECK(!IsActive(0) && !IsActive(1));
}

// By a reset, and by the last release.
void OnlyStreamOrderedBlocksOutliveTheirContext() {
  for (const auto end : {cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxReset}) {
    UsePrimaryContext();
    const CUdeviceptr lost = Allocate(8 * kMiB);
    const CUdeviceptr kept = AllocateOn(nullptr, 8 * kMiB);
    OK(cuMemsetD8Async(kept, 3, kMiB, nullptr));
    OK(cuStreamSynchronize(nullptr));
    OK(end(0));
    CUdeviceptr refused = 0;
    CHECK(cuMemAlloc(&refused, kMiB) != CUDA_SUCCESS && !IsActive(0));

    UsePrimaryContext();
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemFree(lost));
    OK(cuMemsetD8(Allocate(8 * kMiB), 4, kMiB));
    CHECK(Read(kept, kMiB) == std::vector<char>(kMiB, 3));
    OK(cuMemFreeAsync(kept, nullptr));
    ExpectFreeToWait();
    OK(cuDevicePrimaryCtxRelease(0));
  }
}

void TheOldCallsEndAContextToo() {
  UsePrimaryContext();
  const auto detach = Abi<CUcontext>("cuCtxDetach", 2000);
  for (const auto end : {detach, Abi<CUcontext>("cuCtxDestroy", 2000)}) {
    CUcontext context = nullptr;
    OK(cuCtxCreate(&context, nullptr, 0, 0));
    const CUdeviceptr block = Allocate(8 * kMiB);
    OK((Abi<CUcontext*, unsigned>("cuCtxAttach", 2000)(&context, 0)));
    OK(detach(context));
    ExpectUsable(block);
    OK(end(context));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemFree(block));
    ExpectFreeToWait();
  }
}

template <typename Work>
void InChild(Work work) {
  const pid_t child = fork();
  if (child == 0) {
    work();
    std::exit(0);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

// A child can use CUDA only if its parent has not. Meanwhile a thread may hold any lock.
void ForksComeAtAnyTime() {
  InChild([] {
    UsePrimaryContext();
    ExpectUsable(Allocate(kMiB));
  });
  UsePrimaryContext();
  const CUdeviceptr block = Allocate(kMiB);
  const auto fail_and_exit = [&] {
    CUdeviceptr refused = 0;
    CHECK(cuMemAlloc(&refused, kMiB) != CUDA_SUCCESS);
    CHECK(cuMemFree(block) != CUDA_SUCCESS);
    CHECK(cuDevicePrimaryCtxReset(0) != CUDA_SUCCESS);
  };
  std::atomic<bool> stop = false;
  std::thread busy([&, stream = NewStream()] {
    while (!stop) OK(cuMemFreeAsync(AllocateOn(stream, 4096), stream));
  });
  for (int round = 0; round < 4; ++round) InChild(fail_and_exit);
  stop = true;
  busy.join();
  ExpectUsable(block);
  OK(cuDevicePrimaryCtxReset(0));
  InChild(fail_and_exit);
}

// As static destructors do, after the driver's own exit handler.
void BlocksAreFreedAtExit() {
  static CUdeviceptr plain = 0;
  static CUdeviceptr ordered = 0;
  CHECK(std::atexit([] {
          for (const CUresult result :
               {cuMemFree(plain), cuMemFreeAsync(ordered, nullptr), cuMemAlloc(&plain, 100 * kMiB),
                cuDevicePrimaryCtxRelease(0)}) {
            std::printf("%d ", result);
            if (result != CUDA_SUCCESS && result != CUDA_ERROR_DEINITIALIZED) _exit(1);
          }
        }) == 0);
  UsePrimaryContext();
  plain = Allocate(kMiB);
  ordered = AllocateOn(nullptr, kMiB);
}

const Group kLifetimes = {{"a_thread_with_no_context_can_free", AThreadWithNoContextCanFree},
                          {"contexts_keep_apart", ContextsKeepApart},
                          {"a_thread_with_no_context_allocates_only_on_a_stream",
                           AThreadWithNoContextAllocatesOnlyOnAStream},
                          {"an_unused_device_gets_no_context", AnUnusedDeviceGetsNoContext},
                          {"only_stream_ordered_blocks_outlive_their_context",
                           OnlyStreamOrderedBlocksOutliveTheirContext},
                          {"the_old_calls_end_a_context_too", TheOldCallsEndAContextToo},
                          {"forks_come_at_any_time", ForksComeAtAnyTime},
                          {"blocks_are_freed_at_exit", BlocksAreFreedAtExit}};

}  // namespace
}  // namespace scenarios
