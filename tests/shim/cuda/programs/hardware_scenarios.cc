// What programs expect of parts of the driver that the simulator does not have.

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

void SkipIfUnsupported(CUresult result, const char* reason) {
  if (result == CUDA_ERROR_NOT_SUPPORTED) Skip(reason);
  OK(result);
}

// As NCCL and Mooncake register a buffer with a network card: with the range as the driver gave it.
void ABlockOfSeveralPagesHasADmaBuf() {
  constexpr const char* kReason = "needs a driver with dma-buf";
  UsePrimaryContext();
  int supported = 0;
  OK(cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0));
  if (supported == 0) Skip(kReason);
  Allocate(3 * kMiB + 512);
  CUdeviceptr base = 0;
  size_t size = 0;
  OK(cuMemGetAddressRange(&base, &size, Allocate(200 * kMiB) + 100 * kMiB));

  int file = -1;
  SkipIfUnsupported(
      cuMemGetHandleForAddressRange(&file, base, size, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
      kReason);
  CHECK(close(file) == 0);
}

void ArraysGetFreedMemory() {
  UsePrimaryContext();
  constexpr size_t kSide = 8192;
  constexpr size_t kArraySize = kSide * kSide * sizeof(float);
  const CUDA_ARRAY_DESCRIPTOR shape{kSide, kSide, CU_AD_FORMAT_FLOAT, 1};
  const size_t most = FreeBytes() / 10 * 7;
  OK(cuMemFree(Allocate(most)));
  for (size_t taken = kArraySize; taken <= most; taken += kArraySize) {
    CUarray array = nullptr;
    SkipIfUnsupported(cuArrayCreate(&array, &shape), "needs a driver with arrays");
  }
}

// This call has no variant that names contexts, so gpumem leaves it as it is.
void ABatchOfCopiesCrossesDevices() {
  RequireTwoDevices();
  UsePrimaryContext(1);
  CUdeviceptr far = Allocate(kMiB);
  UsePrimaryContext(0);
  CUdeviceptr near = Allocate(kMiB);
  CUstream stream = NewStream();
  OK(cuMemsetD8Async(near, 8, kMiB, stream));

  size_t size = kMiB;
  size_t first = 0;
  CUmemcpyAttributes how{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  SkipIfUnsupported(cuMemcpyBatchAsync(&far, &near, &size, 1, &how, &first, 1, stream),
                    "needs a driver with batches of copies");
  CHECK(Read(far, kMiB, stream) == std::vector<char>(kMiB, 8));
}

}  // namespace
}  // namespace scenarios

int main(int argc, char** argv) {
  return scenarios::Main(
      argc, argv,
      {{"a_block_of_several_pages_has_a_dma_buf", scenarios::ABlockOfSeveralPagesHasADmaBuf},
       {"arrays_get_freed_memory", scenarios::ArraysGetFreedMemory},
       {"a_batch_of_copies_crosses_devices", scenarios::ABatchOfCopiesCrossesDevices}});
}
