// Memory that stays the driver's: managed, pinned, and the program's own pages.

#include <array>
#include <utility>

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

// It ends with 300 MiB managed and 7 MiB pinned too, none of which belongs to a context.
void HostPoolsAndPagesPassThrough() {
  RequireAttribute(CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED, "needs pools of host memory");
  RequireAttribute(CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                   "needs pages of host memory");
  constexpr size_t kPage = 4 * kMiB;
  UsePrimaryContext();
  CUmemLocation host{.type = CU_MEM_LOCATION_TYPE_HOST};
  const CUmemPoolProps pinned{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = host};
  const CUmemPoolProps managed{.allocType = CU_MEM_ALLOCATION_TYPE_MANAGED,
                               .location = OnDevice(0)};
  std::vector<std::pair<CUmemoryPool, size_t>> pools = {
      {nullptr, kMiB}, {nullptr, 2 * kMiB}, {nullptr, 100 * kMiB}, {nullptr, 200 * kMiB}};
  OK(cuMemPoolCreate(&pools[0].first, &pinned));
  OK(cuMemGetDefaultMemPool(&pools[1].first, &host, CU_MEM_ALLOCATION_TYPE_PINNED));
  OK(cuMemPoolCreate(&pools[2].first, &managed));
  OK(cuMemGetDefaultMemPool(&pools[3].first, &host, CU_MEM_ALLOCATION_TYPE_MANAGED));
  for (const auto& [pool, size] : pools) {
    std::array<CUdeviceptr, 3> blocks{};
    for (CUdeviceptr& block : blocks) OK(cuMemAllocFromPoolAsync(&block, size, pool, nullptr));
    OK(cuMemFreeAsync(blocks[0], nullptr));
    OK(cuStreamSynchronize(nullptr));
    OK(cuMemFree(blocks[1]));
  }

  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = host};
  const std::array<CUmemAccessDesc, 2> users = {
      {{host, CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
       {OnDevice(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE}}};
  CUdeviceptr base = 0;
  OK(cuMemAddressReserve(&base, 2 * kPage, 0, 0, 0));
  for (const CUdeviceptr address : {base, base + kPage}) {
    CUmemGenericAllocationHandle handle = 0;
    OK(cuMemCreate(&handle, kPage, &properties, 0));
    OK(cuMemMap(address, kPage, 0, handle, 0));
    OK(cuMemRelease(handle));
  }
  OK(cuMemUnmap(base + kPage, kPage));
  OK(cuMemSetAccess(base, kPage, users.data(), users.size()));
  ExpectUsable(base);
  CHECK(reinterpret_cast<char*>(base)[63] == 42);

  OK(cuDevicePrimaryCtxReset(0));
  UsePrimaryContext();
  CUdeviceptr block = Allocate(200 * kMiB);
  GIVES(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&block, FreeBytes() + 64 * kMiB));
}

const Group kOtherMemory = {
    {"the_programs_own_pages_get_idle_memory", TheProgramsOwnPagesGetIdleMemory},
    {"the_programs_own_pages_pass_through", TheProgramsOwnPagesPassThrough},
    {"managed_and_pinned_memory_pass_through", ManagedAndPinnedMemoryPassThrough},
    {"host_pools_and_pages_pass_through", HostPoolsAndPagesPassThrough}};

}  // namespace
}  // namespace scenarios
