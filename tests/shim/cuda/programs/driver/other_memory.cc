// Memory that stays the driver's: managed, pinned, and the program's own pages.

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

void TheProgramsOwnPagesGetIdleMemory() {
  UsePrimaryContext();
  size_t free = 0;
  size_t total = 0;
  OK(cuMemGetInfo(&free, &total));
  const size_t most = free / 10 * 7 / (2 * kMiB) * (2 * kMiB);
  CUdeviceptr block = 0;
  OK(cuMemAlloc(&block, most));
  OK(cuMemFree(block));

  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemGenericAllocationHandle handle = 0;
  OK(cuMemCreate(&handle, most, &properties, 0));
}

void TheProgramsOwnPagesPassThrough() {
  UsePrimaryContext();
  Allocate(kMiB);
  constexpr size_t kSize = 4 * kMiB;
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = OnDevice(0)};
  const CUmemAccessDesc access{OnDevice(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  CUmemGenericAllocationHandle retained = 0;
  CUdeviceptr base = 0;
  OK(cuMemAddressReserve(&base, 2 * kSize, 0, 0, 0));
  OK(cuMemCreate(&handle, kSize, &properties, 0));
  OK(cuMemMap(base, kSize, 0, handle, 0));
  OK(cuMemSetAccess(base, kSize, &access, 1));
  ExpectUsable(base);

  size_t size = 0;
  OK(cuMemGetAddressRange(nullptr, &size, base + kMiB));
  CHECK(size == kSize);
  OK(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, base));
  CHECK(size == 2 * kSize);
  OK(cuMemRetainAllocationHandle(&retained, reinterpret_cast<void*>(base)));
  CHECK(retained == handle);
  OK(cuMemUnmap(base, kSize));
}

// It ends with 300 MiB managed and 7 MiB pinned, and with a failure, whose report has those.
void ManagedAndPinnedMemoryPassThrough() {
  std::vector<char> own(4 * kMiB);
  const auto take = [&] {
    struct {
      CUdeviceptr managed;
      void* plain;
      void* portable;
    } taken{};
    OK(cuMemAllocManaged(&taken.managed, 300 * kMiB, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemAllocHost(&taken.plain, kMiB));
    OK(cuMemHostAlloc(&taken.portable, 2 * kMiB, CU_MEMHOSTALLOC_PORTABLE));
    OK(cuMemHostRegister(own.data(), own.size(), 0));
    return taken;
  };
  UsePrimaryContext();
  take();
  OK(cuDevicePrimaryCtxReset(0));
  UsePrimaryContext();
  const auto freed = take();
  OK(cuMemFree(freed.managed));
  OK(cuMemFreeHost(freed.plain));
  OK(cuMemFreeHost(freed.portable));
  OK(cuMemHostUnregister(own.data()));

  const auto kept = take();
  GIVES(CUDA_ERROR_INVALID_VALUE, cuMemFree(reinterpret_cast<CUdeviceptr>(kept.plain)));
  CUdeviceptr block = Allocate(200 * kMiB);
  OK(cuMemsetD8(block, 6, 64));
  OK(cuMemcpy(kept.managed, block, 64));
  OK(cuMemcpy(reinterpret_cast<CUdeviceptr>(kept.plain), kept.managed, 64));
  OK(cuCtxSynchronize());
  CHECK(static_cast<char*>(kept.plain)[63] == 6);
  GIVES(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&block, FreeBytes() + 64 * kMiB));
}

const Group kOtherMemory = {
    {"the_programs_own_pages_get_idle_memory", TheProgramsOwnPagesGetIdleMemory},
    {"the_programs_own_pages_pass_through", TheProgramsOwnPagesPassThrough},
    {"managed_and_pinned_memory_pass_through", ManagedAndPinnedMemoryPassThrough}};

}  // namespace
}  // namespace scenarios
