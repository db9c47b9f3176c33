// Stream-ordered pools: the default one, and those that a program creates.

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

cuuint64_t Figure(CUmemPool_attribute attribute, CUmemoryPool pool = DefaultPool()) {
  cuuint64_t value = 0;
  OK(cuMemPoolGetAttribute(pool, attribute, &value));
  return value;
}

CUresult SetFigure(CUmemPool_attribute attribute, cuuint64_t value) {
  return cuMemPoolSetAttribute(DefaultPool(), attribute, &value);
}

void FreeAndWait(CUdeviceptr block) {
  OK(cuMemFreeAsync(block, nullptr));
  OK(cuStreamSynchronize(nullptr));
}

CUmemoryPool CreatePool(CUmemLocation location, size_t most = 0) {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = location;
  properties.maxSize = most;
  CUmemoryPool pool = nullptr;
  OK(cuMemPoolCreate(&pool, &properties));
  return pool;
}

CUdeviceptr AllocateFrom(CUmemoryPool pool, size_t size) {
  CUdeviceptr block = 0;
  OK(cuMemAllocFromPoolAsync(&block, size, pool, nullptr));
  return block;
}

void TheDefaultPoolCountsItsBlocks() {
  UsePrimaryContext();
  Allocate(8 * kMiB);
  const CUdeviceptr first = AllocateOn(nullptr, 64 * kMiB);
  const CUdeviceptr second = AllocateFrom(DefaultPool(), 32 * kMiB);
  CHECK(Figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 96 * kMiB);
  CHECK(Figure(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) == 96 * kMiB);

  FreeAndWait(first);
  CHECK(Figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 32 * kMiB);
  CHECK(Figure(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) == 32 * kMiB);
  for (const auto high : {CU_MEMPOOL_ATTR_USED_MEM_HIGH, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH}) {
    GIVES(CUDA_ERROR_INVALID_VALUE, SetFigure(high, 1));
    CHECK(Figure(high) == 96 * kMiB);
    OK(SetFigure(high, 0));
    CHECK(Figure(high) <= 32 * kMiB);
  }
  OK(cuMemFree(second));
  CHECK(Figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 0);
}

// Programs add what the pool has spare to what the device has free.
void TheDefaultPoolKeepsItsThresholdUntilTrimmed() {
  UsePrimaryContext();
  Allocate(128 * kMiB);
  const size_t room = FreeBytes();
  const auto expect_reserved = [&](size_t reserved) {
    CHECK(Figure(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) == reserved);
    CHECK(FreeBytes() + reserved <= room && FreeBytes() + reserved >= room - 16 * kMiB);
  };
  OK(SetFigure(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 192 * kMiB));
  CHECK(Figure(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) == 192 * kMiB);
  expect_reserved(0);
  FreeAndWait(AllocateOn(nullptr, 256 * kMiB));
  expect_reserved(192 * kMiB);
  for (const size_t keep : {64 * kMiB, size_t{0}}) {
    OK(cuMemPoolTrimTo(DefaultPool(), keep));
    expect_reserved(keep);
  }
}

// The grant comes before the pool's device has a context, and covers blocks of any age.
void PoolAccessReachesOldAndNewBlocks() {
  RequirePeers();
  const auto grant = [](int owner, int reader) {
    const CUmemAccessDesc access{OnDevice(reader), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cuMemPoolSetAccess(DefaultPool(owner), &access, 1));
  };
  const auto allocate_on_device = [](int device) {
    UsePrimaryContext(device);
    const CUdeviceptr block = AllocateOn(nullptr, 80 * kMiB);
    OK(cuStreamSynchronize(nullptr));
    return block + 79 * kMiB;
  };
  grant(0, 1);
  const CUdeviceptr later = allocate_on_device(0);
  const CUdeviceptr earlier = allocate_on_device(1);
  ExpectUsable(later);
  grant(1, 0);
  UsePrimaryContext(0);
  ExpectUsable(earlier);
}

void ACreatedPoolKeepsItsOwnRules() {
  UsePrimaryContext();
  CUmemoryPool pool = CreatePool(OnDevice(0), 64 * kMiB);
  OK(cuDeviceSetMemPool(0, pool));
  const CUdeviceptr block = AllocateOn(nullptr, 32 * kMiB);
  CUdeviceptr refused = 0;
  GIVES(CUDA_ERROR_OUT_OF_MEMORY, cuMemAllocAsync(&refused, 256 * kMiB, nullptr));
  CHECK(Figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool) == 32 * kMiB);
  CHECK(Figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 0);

  OK(cuMemPoolDestroy(pool));
  ExpectUsable(block);
  FreeAndWait(block);
  AllocateOn(nullptr, 256 * kMiB);
  CHECK(Figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 256 * kMiB);
}

void ACreatedPoolGetsIdleMemory() {
  UsePrimaryContext();
  const size_t most = FreeBytes() / 10 * 7;
  OK(cuMemFree(Allocate(most)));
  ExpectUsable(AllocateFrom(CreatePool(OnDevice(0)), most));
}

// Each device ends up with 200 MiB, though one stream asks for it all.
void APoolTakesMemoryWhereItLies() {
  RequireTwoDevices();
  UsePrimaryContext(1);
  UsePrimaryContext(0);
  CUmemLocation host{};
  host.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  const CUdeviceptr on_host = AllocateFrom(CreatePool(host), 200 * kMiB);
  AllocateFrom(CreatePool(OnDevice(1)), 100 * kMiB);
  AllocateFrom(DefaultPool(1), 100 * kMiB);
  ExpectUsable(AllocateOn(nullptr, 200 * kMiB));
  CHECK(Figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, DefaultPool(1)) == 100 * kMiB);
  CHECK(Figure(CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 200 * kMiB);
  FreeAndWait(on_host);
}

const Group kPools = {{"the_default_pool_counts_its_blocks", TheDefaultPoolCountsItsBlocks},
                      {"the_default_pool_keeps_its_threshold_until_trimmed",
                       TheDefaultPoolKeepsItsThresholdUntilTrimmed},
                      {"pool_access_reaches_old_and_new_blocks", PoolAccessReachesOldAndNewBlocks},
                      {"a_created_pool_keeps_its_own_rules", ACreatedPoolKeepsItsOwnRules},
                      {"a_created_pool_gets_idle_memory", ACreatedPoolGetsIdleMemory},
                      {"a_pool_takes_memory_where_it_lies", APoolTakesMemoryWhereItLies}};

}  // namespace
}  // namespace scenarios
