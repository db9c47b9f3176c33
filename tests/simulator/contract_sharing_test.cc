// Sharing between processes. The LegacyIpc tests also run under libgpumem.so.

#include <unistd.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "tests/simulator/contract.h"
#include "tests/simulator/other_process.h"

namespace contract {
namespace {

constexpr unsigned kLazyPeers = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr size_t kShared = 256 * kMiB;  // Far more than a driver takes for its own needs.

class SharingTest : public DriverTest {
 protected:
  static void Write(CUdeviceptr address, const Bytes& bytes) {
    EXPECT_OK(cuMemcpyHtoD(address, bytes.data(), bytes.size()));
    EXPECT_OK(cuCtxSynchronize());
  }

  // How many times kShared has gone since `before` was free. A driver may clean up a little late.
  static void ExpectTaken(size_t before, int expected) {
    const auto taken = [&] {
      return static_cast<int>((before + kShared / 2 - FreeBytes()) / kShared);
    };
    for (int tries = 0; tries < 500 && taken() != expected; ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    EXPECT_EQ(taken(), expected);
  }
};

class LegacyIpc : public SharingTest {
 protected:
  static CUipcMemHandle HandleOf(CUdeviceptr address) {
    CUipcMemHandle handle{};
    EXPECT_OK(cuIpcGetMemHandle(&handle, address));
    return handle;
  }

  static CUdeviceptr Open(CUipcMemHandle handle) {
    CUdeviceptr address = 0;
    EXPECT_OK(cuIpcOpenMemHandle(&address, handle, kLazyPeers));
    return address;
  }
};

TEST_F(LegacyIpc, BothProcessesSeeEachOthersBytes) {
  OtherProcess other;
  for (const size_t size : {kBlock, 3 * kMiB + kBlock, 70 * kMiB}) {
    const CUdeviceptr neighbour = Allocate(size);
    const CUdeviceptr ours = Allocate(size);
    Write(ours + size - kBlock, Pattern());
    Write(neighbour + size - kBlock, Bytes(kBlock, 1));
    other.Run([handle = HandleOf(ours), size] {
      const CUdeviceptr theirs = Open(handle);
      EXPECT_EQ(Read(theirs + size - kBlock), Pattern());
      Write(theirs, Bytes(kBlock, 7));
      EXPECT_OK(cuIpcCloseMemHandle(theirs));
    });
    EXPECT_EQ(Read(ours), Bytes(kBlock, 7));
    EXPECT_EQ(Read(neighbour + size - kBlock), Bytes(kBlock, 1));
  }
}

TEST_F(LegacyIpc, OpeningsAreCounted) {
  const CUdeviceptr ours = Allocate();
  Write(ours, Pattern());
  OtherProcess().Run([handle = HandleOf(ours), again = HandleOf(ours)] {
    const CUdeviceptr theirs = Open(handle);
    EXPECT_EQ(Open(again), theirs);
    EXPECT_OK(cuIpcCloseMemHandle(theirs));
    EXPECT_EQ(Read(theirs), Pattern());
    EXPECT_OK(cuIpcCloseMemHandle(theirs));
    EXPECT_FAILS(cuIpcCloseMemHandle(theirs));
    EXPECT_EQ(Read(Open(handle)), Pattern());
  });
}

TEST_F(LegacyIpc, AReusedAddressGetsANewHandle) {
  const CUdeviceptr first = Allocate(4 * kMiB);
  const CUipcMemHandle old = HandleOf(first);
  ASSERT_OK(cuMemFree(first));
  const CUipcMemHandle fresh = HandleOf(Allocate(4 * kMiB));
  EXPECT_NE(std::memcmp(&old, &fresh, sizeof(old)), 0);
}

TEST_F(LegacyIpc, AnOpenedBlockIsDescribedFromAnyAddressInIt) {
  Allocate(3 * kMiB);
  OtherProcess().Run([handle = HandleOf(Allocate(6 * kMiB))] {
    const CUdeviceptr theirs = Open(handle);
    CUdeviceptr base = 0;
    size_t size = 0;
    EXPECT_OK(cuMemGetAddressRange(&base, &size, theirs + 5 * kMiB));
    EXPECT_EQ(base, theirs);
    EXPECT_EQ(size, 6 * kMiB);
    EXPECT_OK(cuPointerGetAttribute(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, theirs + kMiB));
    EXPECT_EQ(base, theirs);
    Handle mapped = 0;
    EXPECT_FAILS(cuMemRetainAllocationHandle(&mapped, reinterpret_cast<void*>(theirs)));
  });
}

TEST_F(LegacyIpc, AnotherDeviceGetsPeerAccessByOpening) {
  if (const char* reason = WhyNoPeer()) GTEST_SKIP() << reason;
  const CUdeviceptr ours = Allocate();
  OtherProcess(1).Run([handle = HandleOf(ours)] {
    const CUdeviceptr theirs = Open(handle);
    EXPECT_OK(cuMemsetD8(theirs, 9, kBlock));
    EXPECT_OK(cuCtxSynchronize());
    EXPECT_OK(cuIpcCloseMemHandle(theirs));
  });
  EXPECT_EQ(Read(ours), Bytes(kBlock, 9));
}

TEST_F(LegacyIpc, MemoryIsCountedOnceAndReturnsWithTheFree) {
  OtherProcess other;
  Allocate();
  const size_t before = FreeBytes();
  const CUdeviceptr ours = Allocate(kShared);
  const CUdeviceptr theirs = other.Run([handle = HandleOf(ours)] { return Open(handle); });
  ExpectTaken(before, 1);
  other.Run([theirs] { EXPECT_OK(cuIpcCloseMemHandle(theirs)); });
  ExpectTaken(before, 1);
  EXPECT_OK(cuMemFree(ours));
  ExpectTaken(before, 0);
}

TEST_F(LegacyIpc, WhatIsNoHandleOrNoDeviceAllocationIsRefused) {
  CUipcMemHandle handle{};
  CUdeviceptr address = 0;
  EXPECT_FAILS(cuIpcOpenMemHandle(&address, handle, kLazyPeers));
  EXPECT_FAILS(cuIpcCloseMemHandle(Allocate()));
  const CUdeviceptr mapped = Reserve(1);
  Map(mapped);
  EXPECT_FAILS(cuIpcGetMemHandle(&handle, mapped));
  EXPECT_FAILS(cuIpcOpenMemHandle(&address, HandleOf(Allocate()), kLazyPeers));
}

TEST_F(LegacyIpc, AnEventOrdersTheOtherProcessBehindEachRecord) {
  CUevent event = nullptr;
  CUipcEventHandle event_handle{};
  EXPECT_FAILS(cuIpcGetEventHandle(&event_handle, NewEvent()));
  ASSERT_OK(cuEventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
  CUstream stream = NewStream();
  const CUdeviceptr ours = Allocate();
  OtherProcess other;
  const CUdeviceptr theirs = other.Run([handle = HandleOf(ours)] { return Open(handle); });

  for (const uint8_t value : {3, 4}) {
    EXPECT_OK(cuMemsetD8Async(ours, value, kBlock, stream));
    EXPECT_OK(cuEventRecord(event, stream));
    if (value == 3) {
      EXPECT_OK(cuIpcGetEventHandle(&event_handle, event));
    }
    other.Run([event_handle, theirs, value] {
      CUevent opened = nullptr;
      EXPECT_OK(cuIpcOpenEventHandle(&opened, event_handle));
      EXPECT_OK(cuStreamWaitEvent(nullptr, opened, 0));
      EXPECT_EQ(Read(theirs), Bytes(kBlock, value));
      EXPECT_OK(cuEventQuery(opened));
      EXPECT_OK(cuEventDestroy(opened));
    });
  }
}

class ExportedPages : public SharingTest {
 protected:
  static Handle CreateExportable() {
    CUmemAllocationProp properties = On(0);
    properties.requestedHandleTypes = kDescriptor;
    Handle handle = 0;
    EXPECT_OK(cuMemCreate(&handle, kShared, &properties, 0));
    return handle;
  }

  // One that a child process inherits.
  static int Export(Handle handle) {
    int descriptor = -1;
    EXPECT_OK(cuMemExportToShareableHandle(&descriptor, handle, kDescriptor, 0));
    const int inherited = dup(descriptor);
    close(descriptor);
    return inherited;
  }

  // Leaves the mapping as this process's only reference.
  static CUdeviceptr Import(int descriptor) {
    Handle handle = 0;
    CUdeviceptr address = 0;
    const CUmemAccessDesc access = Access(0, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    EXPECT_OK(cuMemImportFromShareableHandle(&handle, reinterpret_cast<void*>(intptr_t{descriptor}),
                                             kDescriptor));
    close(descriptor);
    EXPECT_OK(cuMemAddressReserve(&address, kShared, 0, 0, 0));
    EXPECT_OK(cuMemMap(address, kShared, 0, handle, 0));
    EXPECT_OK(cuMemSetAccess(address, kShared, &access, 1));
    EXPECT_OK(cuMemRelease(handle));
    return address;
  }
};

TEST_F(ExportedPages, OnlyMemoryThatWasCreatedForItIsExported) {
  int descriptor = -1;
  EXPECT_FAILS(cuMemExportToShareableHandle(&descriptor, Create(), kDescriptor, 0));
  const Handle handle = CreateExportable();
  EXPECT_FAILS(cuMemExportToShareableHandle(&descriptor, handle, kDescriptor, 1));
  EXPECT_OK(cuMemRelease(handle));
}

TEST_F(ExportedPages, ADescriptorAloneKeepsTheMemory) {
  const size_t before = FreeBytes();
  const Handle handle = CreateExportable();
  const int descriptor = Export(handle);
  EXPECT_OK(cuMemRelease(handle));
  ExpectTaken(before, 1);
  close(descriptor);
  ExpectTaken(before, 0);
}

TEST_F(ExportedPages, TheBytesAreSharedAndLastUntilTheLastProcessEnds) {
  const size_t before = FreeBytes();
  const Handle handle = CreateExportable();
  const int descriptor = Export(handle);
  OtherProcess other;
  const size_t with_other = FreeBytes() + kShared;
  const CUdeviceptr theirs = other.Run([descriptor] { return Import(descriptor); });
  const CUdeviceptr ours = Import(descriptor);
  ExpectTaken(with_other, 1);

  Write(ours + kShared - kBlock, Pattern());
  EXPECT_OK(cuMemUnmap(ours, kShared));
  EXPECT_OK(cuMemAddressFree(ours, kShared));
  EXPECT_OK(cuMemRelease(handle));
  ExpectTaken(with_other, 1);
  other.Run([theirs] { EXPECT_EQ(Read(theirs + kShared - kBlock), Pattern()); });
  other.Kill();
  ExpectTaken(before, 0);
}

}  // namespace
}  // namespace contract
