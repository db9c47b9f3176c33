// Calls that the driver refuses, or answers with nothing.

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

void InvalidCallsGetTheDriversErrors() {
  CUdeviceptr block = 0;
  size_t pitch = 0;
  GIVES(CUDA_ERROR_NOT_INITIALIZED, cuMemAlloc(&block, kMiB));
  OK(cuInit(0));
  GIVES(CUDA_ERROR_INVALID_CONTEXT, cuMemAlloc(&block, kMiB));
  UsePrimaryContext();
  GIVES(CUDA_ERROR_INVALID_VALUE, cuMemAlloc(&block, 0));
  GIVES(CUDA_ERROR_INVALID_VALUE, cuMemAlloc(nullptr, kMiB));
  GIVES(CUDA_ERROR_INVALID_VALUE, cuMemAllocPitch(&block, &pitch, 100, 100, 3));
  CHECK(cuMemAllocPitch(&block, &pitch, 2048 * kMiB, 1, 4) != CUDA_SUCCESS);
  OK(cuMemFree(0));

  OK(cuMemAlloc(&block, kMiB));
  OK(cuMemFree(block));
  GIVES(CUDA_ERROR_INVALID_VALUE, cuMemFree(block));
  OK(cuMemAlloc(&block, kMiB));
  ExpectUsable(block);
}

void StreamOrderedCallsTakeNothingAndRefuseStrangers() {
  UsePrimaryContext();
  const CUdeviceptr kept = AllocateOn(nullptr, kMiB);
  const CUdeviceptr freed = AllocateOn(nullptr, kMiB);
  OK(cuMemFreeAsync(freed, nullptr));
  OK(cuStreamSynchronize(nullptr));
  CHECK(AllocateOn(nullptr, 0) == 0);
  OK(cuMemFreeAsync(0, nullptr));
  for (const CUdeviceptr bad : {freed, kept + 512, reinterpret_cast<CUdeviceptr>(&kept)}) {
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemFreeAsync(bad, nullptr));
  }
  ExpectUsable(kept);
  OK(cuMemFreeAsync(Allocate(kMiB), nullptr));
}

// NCCL would take the handle of one page for the whole block's.
void ABlockIsNotMadeOfHandles() {
  UsePrimaryContext();
  const CUdeviceptr block = Allocate(2 * kMiB);
  CUmemGenericAllocationHandle handle = 0;
  GIVES(CUDA_ERROR_INVALID_VALUE,
        cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(block)));
  CHECK(cuMemUnmap(block, 2 * kMiB) != CUDA_SUCCESS);
  ExpectUsable(block);
}

const Group kErrors = {{"invalid_calls_get_the_drivers_errors", InvalidCallsGetTheDriversErrors},
                       {"stream_ordered_calls_take_nothing_and_refuse_strangers",
                        StreamOrderedCallsTakeNothingAndRefuseStrangers},
                       {"a_block_is_not_made_of_handles", ABlockIsNotMadeOfHandles}};

}  // namespace
}  // namespace scenarios
