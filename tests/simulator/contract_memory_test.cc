// The contract for mapped, ordinary and stream-ordered memory.

#include <thread>

#include "tests/simulator/contract.h"

namespace contract {
namespace {

// Large enough to stand out from the driver's own use of memory.
constexpr size_t kLarge = 256 * kMiB;

using Mapping = DriverTest;
using Allocation = DriverTest;
using Pool = DriverTest;

unsigned long long AccessOf(CUdeviceptr address, int device) {
  unsigned long long flags = ~0ULL;
  const CUmemLocation location = {CU_MEM_LOCATION_TYPE_DEVICE, {device}};
  EXPECT_OK(cuMemGetAccess(&flags, &location, address));
  return flags;
}

cuuint64_t Attribute(CUmemoryPool pool, CUmemPool_attribute attribute) {
  cuuint64_t value = ~0ULL;
  EXPECT_OK(cuMemPoolGetAttribute(pool, attribute, &value));
  return value;
}

CUmemoryPool NewPool() {
  CUmemPoolProps properties = {};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, {0}};
  CUmemoryPool pool = nullptr;
  EXPECT_OK(cuMemPoolCreate(&pool, &properties));
  return pool;
}

TEST_F(Mapping, HandleSizesAreMultiplesOfTwoMiB) {
  EXPECT_EQ(page, 2 * kMiB);
  const CUmemAllocationProp properties = On(0);
  Handle handle = 0;
  EXPECT_EQ(cuMemCreate(&handle, page + kBlock, &properties, 0), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Mapping, AHandleLargerThanTheDeviceIsOutOfMemory) {
  const CUmemAllocationProp properties = On(0);
  Handle handle = 0;
  EXPECT_EQ(cuMemCreate(&handle, (TotalBytes() / page + 1) * page, &properties, 0),
            CUDA_ERROR_OUT_OF_MEMORY);
}

TEST_F(Mapping, ReservationsMayExceedTheDeviceAndHonourAlignment) {
  constexpr size_t kAlignment = 64 * kMiB;
  const size_t size = (TotalBytes() / kAlignment + 1) * 2 * kAlignment;
  CUdeviceptr base = 0;
  ASSERT_OK(cuMemAddressReserve(&base, size, kAlignment, 0, 0));
  EXPECT_EQ(base % kAlignment, 0);
  EXPECT_OK(cuMemAddressFree(base, size));
  EXPECT_FAILS(cuMemAddressReserve(&base, page, 3 * page, 0, 0));
}

TEST_F(Mapping, AReservationIsFreedOnlyAsItWasMade) {
  const CUdeviceptr base = Reserve(2);
  EXPECT_FAILS(cuMemAddressFree(base, page));
  EXPECT_FAILS(cuMemAddressFree(base + page, page));
}

TEST_F(Mapping, OnlyWholeHandlesAreMapped) {
  const CUdeviceptr base = Reserve(4);
  const Handle handle = Create(2);
  EXPECT_FAILS(cuMemMap(base, page, page, handle, 0));
  EXPECT_FAILS(cuMemMap(base, page, 0, handle, 0));
  EXPECT_FAILS(cuMemMap(base, 3 * page, 0, handle, 0));
}

TEST_F(Mapping, OnlyAlignedReservedVacantAddressesAreMapped) {
  const CUdeviceptr base = Reserve(3);
  Map(base);
  const Handle handle = Create(2);
  EXPECT_FAILS(cuMemMap(base, 2 * page, 0, handle, 0));
  EXPECT_FAILS(cuMemMap(base + page + kBlock, page, 0, Create(), 0));
  EXPECT_FAILS(cuMemMap(base + 2 * page, 2 * page, 0, handle, 0));
}

TEST_F(Mapping, EveryMappingStartsWithoutAccess) {
  const CUdeviceptr base = Reserve(2);
  const Handle handle = Map(base);
  EXPECT_EQ(AccessOf(base, 0), CU_MEM_ACCESS_FLAGS_PROT_NONE);
  ASSERT_OK(Grant(base));
  Map(base + page, 1, handle);
  EXPECT_EQ(AccessOf(base, 0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EXPECT_EQ(AccessOf(base + page, 0), CU_MEM_ACCESS_FLAGS_PROT_NONE);
}

TEST_F(Mapping, SettingAccessNeedsAMappedRangeAndAtLeastOneDevice) {
  const CUdeviceptr base = Reserve(2);
  Map(base);
  EXPECT_FAILS(Grant(base, 2));
  const CUmemAccessDesc access = Access(0, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EXPECT_FAILS(cuMemSetAccess(base, page, &access, 0));
}

TEST_F(Mapping, OneGrantAndOneCopyMaySpanHandles) {
  const CUdeviceptr base = Reserve(2);
  Map(base);
  Map(base + page);
  ASSERT_OK(Grant(base, 2));
  const CUdeviceptr seam = base + page - kBlock / 2;
  ASSERT_OK(cuMemcpyHtoD(seam, Pattern().data(), kBlock));
  EXPECT_EQ(Read(seam), Pattern());
}

TEST_F(Mapping, AliasesShowTheSameBytes) {
  const CUdeviceptr base = Reserve(2);
  Map(base + page, 1, Map(base));
  ASSERT_OK(Grant(base, 2));
  ASSERT_OK(cuMemcpyHtoD(base, Pattern().data(), kBlock));
  EXPECT_EQ(Read(base + page), Pattern());
}

TEST_F(Mapping, AHandleKeepsItsBytesWhenItMoves) {
  const CUdeviceptr base = Reserve(2);
  const Handle handle = Create();
  ASSERT_OK(cuMemMap(base, page, 0, handle, 0));
  ASSERT_OK(Grant(base));
  ASSERT_OK(cuMemsetD8(base, 7, kBlock));
  ASSERT_OK(cuCtxSynchronize());
  ASSERT_OK(cuMemUnmap(base, page));
  Map(base + page, 1, handle);
  ASSERT_OK(Grant(base + page));
  EXPECT_EQ(Read(base + page), Bytes(kBlock, 7));
}

TEST_F(Mapping, UnmapTakesSeveralMappingsButNeverPartOfOne) {
  const CUdeviceptr base = Reserve(3);
  ASSERT_OK(cuMemMap(base, 2 * page, 0, Create(2), 0));
  ASSERT_OK(cuMemMap(base + 2 * page, page, 0, Create(), 0));
  EXPECT_FAILS(cuMemUnmap(base, page));
  EXPECT_OK(cuMemUnmap(base, 3 * page));
}

TEST_F(Mapping, MemoryReleasedWhileMappedReturnsAtTheUnmap) {
  const CUdeviceptr base = Reserve(kLarge / page);
  const CUmemAllocationProp properties = On(0);
  Handle handle = 0;
  ASSERT_OK(cuMemCreate(&handle, kLarge, &properties, 0));
  ASSERT_OK(cuMemMap(base, kLarge, 0, handle, 0));
  ASSERT_OK(cuMemRelease(handle));
  ASSERT_OK(Grant(base, kLarge / page));
  ASSERT_OK(cuMemsetD8(base, 7, kBlock));
  EXPECT_EQ(Read(base), Bytes(kBlock, 7));
  const size_t while_mapped = FreeBytes();
  ASSERT_OK(cuMemUnmap(base, kLarge));
  EXPECT_GT(FreeBytes(), while_mapped + kLarge / 2);
}

TEST_F(Mapping, NeedsNoCurrentContext) {
  CUdeviceptr base = 0;
  std::thread([&] {
    base = Reserve(1);
    Map(base);
    EXPECT_OK(Grant(base));
  }).join();
  ASSERT_OK(cuMemsetD8(base, 7, kBlock));
  EXPECT_EQ(Read(base), Bytes(kBlock, 7));
}

TEST_F(Mapping, AHandleCanBeRetainedFromItsAddress) {
  const CUdeviceptr base = Reserve(1);
  const Handle mapped = Map(base);
  Handle retained = 0;
  ASSERT_OK(cuMemRetainAllocationHandle(&retained, reinterpret_cast<void*>(base + kBlock)));
  EXPECT_EQ(retained, mapped);
  EXPECT_OK(cuMemRelease(retained));
}

TEST_F(Mapping, APeerNeedsItsOwnGrantEvenWithPeerAccessEnabled) {
  if (const char* reason = WhyNoPeer()) GTEST_SKIP() << reason;
  const CUdeviceptr base = Reserve(1);
  Map(base);
  ASSERT_OK(Grant(base));
  ASSERT_OK(cuMemsetD8(base, 7, kBlock));
  ASSERT_OK(cuCtxSynchronize());
  ASSERT_OK(cuCtxPushCurrent(NewContext(1)));
  EXPECT_OK(cuCtxEnablePeerAccess(context, 0));
  EXPECT_EQ(AccessOf(base, 1), CU_MEM_ACCESS_FLAGS_PROT_NONE);
  EXPECT_OK(Grant(base, 1, 1));
  const CUdeviceptr copy = Allocate();
  EXPECT_OK(cuMemcpyDtoD(copy, base, kBlock));
  EXPECT_EQ(Read(copy), Bytes(kBlock, 7));
  ASSERT_OK(cuCtxPopCurrent(nullptr));
}

TEST_F(Allocation, NeedsACurrentContext) {
  std::thread([] {
    CUdeviceptr address = 0;
    EXPECT_EQ(cuMemAlloc(&address, kBlock), CUDA_ERROR_INVALID_CONTEXT);
  }).join();
}

TEST_F(Allocation, ZeroBytesAreInvalidAndTooManyAreOutOfMemory) {
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAlloc(&address, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemAlloc(&address, TotalBytes() + 1), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_OK(cuMemAlloc(&address, 1));
  EXPECT_EQ(address % 256, 0);
}

TEST_F(Allocation, TakesMemoryUntilItIsFreedAndIsFreedOnlyOnce) {
  const size_t before = FreeBytes();
  const CUdeviceptr address = Allocate(kLarge);
  EXPECT_LT(FreeBytes(), before - kLarge / 2);
  EXPECT_OK(cuMemFree(address));
  EXPECT_GT(FreeBytes(), before - kLarge / 2);
  EXPECT_FAILS(cuMemFree(address));
}

TEST_F(Allocation, APitchedCopySkipsThePadding) {
  constexpr size_t kWidth = 100;
  CUdeviceptr address = 0;
  size_t pitch = 0;
  ASSERT_OK(cuMemAllocPitch(&address, &pitch, kWidth, 2, 4));
  ASSERT_GE(pitch, kWidth);
  const Bytes rows = Pattern(2 * kWidth);
  const CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                              .srcHost = rows.data(),
                              .srcPitch = kWidth,
                              .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                              .dstDevice = address,
                              .dstPitch = pitch,
                              .WidthInBytes = kWidth,
                              .Height = 2};
  ASSERT_OK(cuMemcpy2D(&copy));
  EXPECT_EQ(Read(address + pitch, kWidth), Bytes(rows.begin() + kWidth, rows.end()));
  CUDA_MEMCPY2D past_the_row = copy;
  past_the_row.dstXInBytes = pitch - kWidth + 1;
  EXPECT_FAILS(cuMemcpy2D(&past_the_row));
  EXPECT_EQ(cuMemAllocPitch(&address, &pitch, kWidth, 2, 3), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Allocation, AWideMemsetRepeatsItsWholeValue) {
  const CUdeviceptr address = Allocate();
  ASSERT_OK(cuMemsetD32(address, 0x04030201, 2));
  EXPECT_EQ(Read(address, 8), Bytes({1, 2, 3, 4, 1, 2, 3, 4}));
}

TEST_F(Allocation, IsDescribedFromAnyAddressInsideIt) {
  const CUdeviceptr address = Allocate(page);
  CUdeviceptr base = 0;
  size_t size = 0;
  ASSERT_OK(cuMemGetAddressRange(&base, &size, address + kBlock));
  EXPECT_EQ(base, address);
  EXPECT_EQ(size, page);
  CUcontext owner = nullptr;
  ASSERT_OK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, address + kBlock));
  EXPECT_EQ(owner, context);
}

TEST_F(Allocation, HasADevicePointerOnlyForAContextThatReachesIt) {
  if (const char* reason = WhyNoPeer()) GTEST_SKIP() << reason;
  CUdeviceptr address = Allocate();
  const auto ask = [&] {
    return cuPointerGetAttribute(&address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address);
  };
  std::thread([&] { EXPECT_EQ(ask(), CUDA_ERROR_INVALID_CONTEXT); }).join();
  EXPECT_EQ(cuCtxEnablePeerAccess(context, 0), CUDA_ERROR_INVALID_CONTEXT);
  ASSERT_OK(cuCtxPushCurrent(NewContext(1)));
  EXPECT_EQ(ask(), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(cuCtxEnablePeerAccess(context, 0));
  EXPECT_OK(ask());
  ASSERT_OK(cuCtxPopCurrent(nullptr));
}

TEST_F(Allocation, BufferIdsAreNeverReused) {
  const auto id_of_a_new_buffer = [] {
    unsigned long long id = 0;
    const CUdeviceptr address = Allocate();
    EXPECT_OK(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address));
    EXPECT_OK(cuMemFree(address));
    return id;
  };
  EXPECT_NE(id_of_a_new_buffer(), id_of_a_new_buffer());
}

TEST_F(Allocation, ManagedMemoryIsReadableByTheHostAfterAWait) {
  CUdeviceptr address = 0;
  ASSERT_OK(cuMemAllocManaged(&address, kBlock, CU_MEM_ATTACH_GLOBAL));
  ASSERT_OK(cuMemsetD8(address, 7, kBlock));
  ASSERT_OK(cuCtxSynchronize());
  EXPECT_EQ(reinterpret_cast<const uint8_t*>(address)[kBlock - 1], 7);
  EXPECT_OK(cuMemFree(address));
}

TEST_F(Allocation, APeerCopyNeedsNoPeerAccess) {
  if (const char* reason = WhyNoPeer()) GTEST_SKIP() << reason;
  const CUdeviceptr source = Allocate();
  ASSERT_OK(cuMemsetD8(source, 7, kBlock));
  ASSERT_OK(cuCtxSynchronize());
  CUcontext peer = NewContext(1);
  ASSERT_OK(cuCtxPushCurrent(peer));
  const CUdeviceptr target = Allocate();
  EXPECT_OK(cuMemcpyPeerAsync(target, peer, source, context, kBlock, nullptr));
  EXPECT_EQ(Read(target), Bytes(kBlock, 7));
  ASSERT_OK(cuCtxPopCurrent(nullptr));
}

TEST_F(Pool, GivesMemoryBackAtASynchronizationByDefault) {
  CUmemoryPool pool = NewPool();
  CUdeviceptr address = 0;
  ASSERT_OK(cuMemAllocFromPoolAsync(&address, kLarge, pool, nullptr));
  EXPECT_EQ(Attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), kLarge);
  ASSERT_OK(cuMemFreeAsync(address, nullptr));
  ASSERT_OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(Attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
  EXPECT_EQ(Attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), kLarge);
  EXPECT_OK(cuMemPoolDestroy(pool));
}

TEST_F(Pool, KeepsItsThresholdUntilTrimmedAndSparesWhatIsInUse) {
  CUmemoryPool pool = NewPool();
  cuuint64_t everything = UINT64_MAX;
  ASSERT_OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &everything));
  CUdeviceptr address = 0;
  ASSERT_OK(cuMemAllocFromPoolAsync(&address, kLarge, pool, nullptr));
  ASSERT_OK(cuMemPoolTrimTo(pool, 0));
  EXPECT_GE(Attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), kLarge);
  ASSERT_OK(cuMemFreeAsync(address, nullptr));
  ASSERT_OK(cuStreamSynchronize(nullptr));
  EXPECT_GE(Attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), kLarge);
  ASSERT_OK(cuMemPoolTrimTo(pool, 0));
  EXPECT_EQ(Attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
  EXPECT_OK(cuMemPoolDestroy(pool));
}

TEST_F(Pool, WatermarksResetOnlyToZero) {
  CUmemoryPool pool = NewPool();
  cuuint64_t value = 1;
  EXPECT_FAILS(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &value));
  value = 0;
  EXPECT_OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &value));
  EXPECT_OK(cuMemPoolDestroy(pool));
}

TEST_F(Pool, DestroyingTheCurrentOneRestoresTheDefaultAndSparesItsAllocations) {
  CUmemoryPool pool = NewPool();
  ASSERT_OK(cuDeviceSetMemPool(0, pool));
  CUdeviceptr address = 0;
  ASSERT_OK(cuMemAllocAsync(&address, kBlock, nullptr));
  EXPECT_EQ(Attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), kBlock);
  ASSERT_OK(cuMemPoolDestroy(pool));
  ASSERT_OK(cuMemsetD8(address, 7, kBlock));
  EXPECT_EQ(Read(address), Bytes(kBlock, 7));
  EXPECT_OK(cuMemFreeAsync(address, nullptr));

  CUmemoryPool default_pool = nullptr;
  ASSERT_OK(cuDeviceGetDefaultMemPool(&default_pool, 0));
  ASSERT_OK(cuDeviceGetMemPool(&pool, 0));
  EXPECT_EQ(pool, default_pool);
  EXPECT_FAILS(cuMemPoolDestroy(default_pool));
}

}  // namespace
}  // namespace contract
