// The contract for lookups, contexts, streams, events and capture.

#include <dlfcn.h>

#include <thread>

#include "tests/simulator/contract.h"

namespace contract {
namespace {

using Lookup = DriverTest;
using Context = DriverTest;
using Stream = DriverTest;
using Capture = DriverTest;

void* Find(const char* name, int version, cuuint64_t flags = CU_GET_PROC_ADDRESS_LEGACY_STREAM) {
  void* function = &flags;
  EXPECT_OK(cuGetProcAddress(name, &function, version, flags, nullptr));
  return function;
}

unsigned long long IdOf(CUstream stream) {
  unsigned long long id = 0;
  EXPECT_OK(cuStreamGetId(stream, &id));
  return id;
}

// Ends the capture, and gives its verdict.
CUresult EndAndDiscard(CUstream stream) {
  CUgraph graph = nullptr;
  const CUresult result = cuStreamEndCapture(stream, &graph);
  if (result == CUDA_SUCCESS) cuGraphDestroy(graph);
  return result;
}

CUresult TryAllocating() {
  CUdeviceptr address = 0;
  return cuMemAlloc(&address, kBlock);
}

TEST_F(Lookup, AnUnknownOrTooNewNameSucceedsWithNull) {
  void* function = nullptr;
  CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SUCCESS;
  EXPECT_EQ(Find("cuNoSuchFunction", 12000), nullptr);
  EXPECT_OK(cuGetProcAddress("cuNoSuchFunction", &function, 12000, 0, &status));
  EXPECT_EQ(status, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  EXPECT_EQ(Find("cuMemAllocAsync", 11010), nullptr);
  EXPECT_OK(cuGetProcAddress("cuMemAllocAsync", &function, 11010, 0, &status));
  EXPECT_EQ(status, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
}

TEST_F(Lookup, AVersionAboveTheDriversIsInvalid) {
  int version = 0;
  ASSERT_OK(cuDriverGetVersion(&version));
  void* function = nullptr;
  EXPECT_EQ(cuGetProcAddress("cuInit", &function, version + 1000, 0, nullptr),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Lookup, TheVersionChoosesTheAbi) {
  EXPECT_EQ(Find("cuMemAlloc", 3020), Find("cuMemAlloc", 12000));
  EXPECT_NE(Find("cuGetProcAddress", 11030), Find("cuGetProcAddress", 12000));
  CUdeviceptr address = 0;
  ASSERT_OK(reinterpret_cast<decltype(&cuMemAlloc)>(Find("cuMemAlloc", 3020))(&address, kBlock));
  EXPECT_OK(cuMemFree(address));
}

TEST_F(Lookup, APerThreadVariantTakesNullForThePerThreadStream) {
  constexpr cuuint64_t kPerThread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  unsigned long long id = 0;
  ASSERT_OK(reinterpret_cast<decltype(&cuStreamGetId)>(Find("cuStreamGetId", 12000, kPerThread))(
      nullptr, &id));
  EXPECT_EQ(id, IdOf(CU_STREAM_PER_THREAD));
  EXPECT_NE(id, IdOf(nullptr));
  EXPECT_EQ(IdOf(nullptr), IdOf(CU_STREAM_LEGACY));
  EXPECT_EQ(Find("cuMemAlloc", 12000, kPerThread), Find("cuMemAlloc", 12000));
}

TEST_F(Lookup, TheLibraryExportsEachAbiUnderItsOwnName) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  ASSERT_NE(library, nullptr);
  for (const char* symbol : {"cuMemAlloc_v2", "cuMemAllocAsync_ptsz", "cuMemcpyHtoD_v2_ptds",
                             "cuDevicePrimaryCtxReset", "cuDevicePrimaryCtxReset_v2"}) {
    EXPECT_NE(dlsym(library, symbol), nullptr) << symbol;
  }
}

TEST_F(Lookup, ErrorsHaveNames) {
  const char* name = nullptr;
  ASSERT_OK(cuGetErrorName(CUDA_ERROR_OUT_OF_MEMORY, &name));
  EXPECT_STREQ(name, "CUDA_ERROR_OUT_OF_MEMORY");
}

TEST_F(Context, EachThreadHasItsOwnStack) {
  CUcontext other = NewContext(0);
  CUcontext current = nullptr;
  ASSERT_OK(cuCtxPushCurrent(other));
  std::thread([&] { EXPECT_OK(cuCtxGetCurrent(&current)); }).join();
  EXPECT_EQ(current, nullptr);
  ASSERT_OK(cuCtxPopCurrent(&current));
  EXPECT_EQ(current, other);
  ASSERT_OK(cuCtxGetCurrent(&current));
  EXPECT_EQ(current, context);
}

TEST_F(Context, ThePrimaryOneLivesUntilItsLastRelease) {
  const auto is_active = [] {
    unsigned flags = 0;
    int active = 0;
    EXPECT_OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    return active != 0;
  };
  CUcontext primary = nullptr;
  ASSERT_OK(cuDevicePrimaryCtxRetain(&primary, 0));
  ASSERT_OK(cuDevicePrimaryCtxRetain(&primary, 0));
  ASSERT_OK(cuDevicePrimaryCtxRelease(0));
  EXPECT_TRUE(is_active());
  ASSERT_OK(cuDevicePrimaryCtxRelease(0));
  EXPECT_FALSE(is_active());
  EXPECT_EQ(cuDevicePrimaryCtxRelease(0), CUDA_ERROR_INVALID_CONTEXT);
}

TEST_F(Context, AResetFreesItsAllocationsButNotMappedMemory) {
  constexpr size_t kLarge = 256 * kMiB;
  CUcontext primary = nullptr;
  ASSERT_OK(cuDevicePrimaryCtxRetain(&primary, 0));
  const size_t before = FreeBytes();
  ASSERT_OK(cuCtxPushCurrent(primary));
  Allocate(kLarge);
  const CUdeviceptr base = Reserve(1);
  Map(base);
  EXPECT_OK(Grant(base));
  EXPECT_OK(cuMemsetD8(base, 7, kBlock));
  EXPECT_OK(cuCtxSynchronize());
  ASSERT_OK(cuCtxPopCurrent(&primary));

  ASSERT_OK(cuDevicePrimaryCtxReset(0));
  EXPECT_GT(FreeBytes(), before - kLarge / 2);
  EXPECT_EQ(Read(base), Bytes(kBlock, 7));
  EXPECT_OK(cuDevicePrimaryCtxRelease(0));
}

TEST_F(Context, PeerAccessIsEnabledAndDisabledOnce) {
  if (const char* reason = WhyNoPeer()) GTEST_SKIP() << reason;
  ASSERT_OK(cuCtxPushCurrent(NewContext(1)));
  EXPECT_OK(cuCtxEnablePeerAccess(context, 0));
  EXPECT_EQ(cuCtxEnablePeerAccess(context, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  EXPECT_OK(cuCtxDisablePeerAccess(context));
  EXPECT_EQ(cuCtxDisablePeerAccess(context), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
  ASSERT_OK(cuCtxPopCurrent(nullptr));
}

TEST_F(Context, AnEventIsRecordedOnlyInItsOwn) {
  CUevent event = NewEvent();
  CUcontext other = NewContext(0);
  ASSERT_OK(cuCtxPushCurrent(other));
  EXPECT_FAILS(cuEventRecord(event, NewStream()));
  EXPECT_EQ(cuCtxRecordEvent(other, event), CUDA_ERROR_INVALID_HANDLE);
  ASSERT_OK(cuCtxPopCurrent(&other));
}

TEST_F(Stream, IdsAreNeverReused) {
  CUstream stream = NewStream();
  const unsigned long long id = IdOf(stream);
  ASSERT_OK(cuStreamDestroy(stream));
  EXPECT_NE(IdOf(NewStream()), id);
}

TEST_F(Stream, AnEventOrdersTwoOfThem) {
  const CUdeviceptr source = Allocate();
  const CUdeviceptr target = Allocate();
  CUstream producer = NewStream();
  CUstream consumer = NewStream();
  CUevent written = NewEvent();
  ASSERT_OK(cuMemsetD8Async(source, 7, kBlock, producer));
  ASSERT_OK(cuEventRecord(written, producer));
  ASSERT_OK(cuStreamWaitEvent(consumer, written, 0));
  ASSERT_OK(cuMemcpyDtoDAsync(target, source, kBlock, consumer));
  ASSERT_OK(cuStreamSynchronize(consumer));
  EXPECT_OK(cuEventQuery(written));
  EXPECT_EQ(Read(target), Bytes(kBlock, 7));
}

TEST_F(Stream, TheLegacyOneIsOrderedWithBlockingAndPerThreadOnes) {
  const CUdeviceptr address = Allocate();
  ASSERT_OK(cuMemsetD8Async(address, 1, kBlock, NewStream(CU_STREAM_DEFAULT)));
  ASSERT_OK(cuMemsetD8Async(address, 2, kBlock, CU_STREAM_LEGACY));
  ASSERT_OK(cuMemsetD8Async(address, 3, kBlock, CU_STREAM_PER_THREAD));
  EXPECT_EQ(Read(address), Bytes(kBlock, 3));
}

TEST_F(Stream, PollingEndsAndLeavesPinnedMemoryWritten) {
  const CUdeviceptr address = Allocate();
  void* pinned = nullptr;
  ASSERT_OK(cuMemAllocHost(&pinned, kBlock));
  CUstream stream = NewStream();
  ASSERT_OK(cuMemsetD8Async(address, 7, kBlock, stream));
  ASSERT_OK(cuMemcpyDtoHAsync(pinned, address, kBlock, stream));
  CUresult result = CUDA_ERROR_NOT_READY;
  while (result == CUDA_ERROR_NOT_READY) result = cuStreamQuery(stream);
  EXPECT_OK(result);
  EXPECT_EQ(static_cast<const uint8_t*>(pinned)[kBlock - 1], 7);
}

TEST_F(Stream, APageableSourceMayChangeOnceTheCopyReturns) {
  const CUdeviceptr address = Allocate();
  Bytes source(kBlock, 7);
  ASSERT_OK(cuMemcpyHtoD(address, source.data(), kBlock));
  source.assign(kBlock, 0);
  EXPECT_EQ(Read(address), Bytes(kBlock, 7));
}

TEST_F(Stream, AHostFunctionHasRunAfterAWait) {
  bool ran = false;
  CUstream stream = NewStream();
  ASSERT_OK(cuLaunchHostFunc(stream, [](void* flag) { *static_cast<bool*>(flag) = true; }, &ran));
  ASSERT_OK(cuStreamSynchronize(stream));
  EXPECT_TRUE(ran);
}

TEST_F(Capture, WorkRunsOnlyWhenTheGraphIsLaunched) {
  const CUdeviceptr address = Allocate();
  ASSERT_OK(cuMemsetD8(address, 1, kBlock));
  ASSERT_OK(cuCtxSynchronize());
  CUstream stream = NewStream();
  CUgraph graph = nullptr;
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_OK(cuMemsetD8Async(address, 7, kBlock, stream));
  ASSERT_OK(cuStreamEndCapture(stream, &graph));
  EXPECT_EQ(Read(address), Bytes(kBlock, 1));

  CUgraphExec executable = nullptr;
  ASSERT_OK(cuGraphInstantiate(&executable, graph, 0));
  ASSERT_OK(cuGraphDestroy(graph));
  ASSERT_OK(cuGraphLaunch(executable, stream));
  ASSERT_OK(cuStreamSynchronize(stream));
  EXPECT_EQ(Read(address), Bytes(kBlock, 7));
  EXPECT_OK(cuGraphExecDestroy(executable));
}

TEST_F(Capture, AnUnsafeCallInvalidatesIt) {
  CUstream stream = NewStream();
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_EQ(TryAllocating(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  EXPECT_OK(cuStreamIsCapturing(stream, &status));
  EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  EXPECT_EQ(EndAndDiscard(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, ARelaxedThreadMayAllocateAndQuery) {
  CUstream stream = NewStream();
  CUevent event = NewEvent();
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  EXPECT_OK(cuThreadExchangeStreamCaptureMode(&mode));
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_OK(TryAllocating());
  EXPECT_OK(cuEventQuery(event));
  EXPECT_OK(cuThreadExchangeStreamCaptureMode(&mode));
  EXPECT_OK(EndAndDiscard(stream));
}

TEST_F(Capture, OnlyAGlobalOneBarsOtherThreads) {
  const auto allocate_on_another_thread_during = [&](CUstreamCaptureMode mode) {
    CUstream stream = NewStream();
    CUresult result = CUDA_ERROR_UNKNOWN;
    EXPECT_OK(cuStreamBeginCapture(stream, mode));
    std::thread([&] {
      EXPECT_OK(cuCtxSetCurrent(context));
      result = TryAllocating();
    }).join();
    EndAndDiscard(stream);
    return result;
  };
  EXPECT_OK(allocate_on_another_thread_during(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  EXPECT_EQ(allocate_on_another_thread_during(CU_STREAM_CAPTURE_MODE_GLOBAL),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

TEST_F(Capture, MappingLeavesItIntact) {
  CUstream stream = NewStream();
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  const CUdeviceptr base = Reserve(1);
  Map(base);
  EXPECT_OK(Grant(base));
  EXPECT_OK(EndAndDiscard(stream));
}

TEST_F(Capture, AContextEventInvalidatesEvenARelaxedOne) {
  CUstream stream = NewStream();
  CUevent fence = NewEvent();
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  EXPECT_EQ(cuCtxRecordEvent(context, fence), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(EndAndDiscard(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, ACapturedEventCannotBeQueried) {
  CUstream stream = NewStream();
  CUevent event = NewEvent();
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  EXPECT_OK(cuEventRecord(event, stream));
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_CAPTURED_EVENT);
  EndAndDiscard(stream);
}

TEST_F(Capture, OnABlockingStreamItHidesTheLegacyStream) {
  CUstream stream = NewStream(CU_STREAM_DEFAULT);
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  EXPECT_EQ(cuStreamIsCapturing(CU_STREAM_LEGACY, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_OK(EndAndDiscard(stream));
}

TEST_F(Capture, AForkedStreamMustRejoin) {
  const CUdeviceptr address = Allocate();
  const auto fork = [&](bool rejoin) {
    CUstream origin = NewStream();
    CUstream branch = NewStream();
    CUevent event = NewEvent();
    EXPECT_OK(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_OK(cuEventRecord(event, origin));
    EXPECT_OK(cuStreamWaitEvent(branch, event, 0));
    EXPECT_OK(cuMemsetD8Async(address, 7, kBlock, branch));
    if (rejoin) {
      EXPECT_OK(cuEventRecord(event, branch));
      EXPECT_OK(cuStreamWaitEvent(origin, event, 0));
    }
    return EndAndDiscard(origin);
  };
  EXPECT_OK(fork(true));
  EXPECT_EQ(fork(false), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

TEST_F(Capture, ItFreesOnlyAGraphsOwnAllocations) {
  CUstream stream = NewStream();
  CUdeviceptr outside = 0;
  CUdeviceptr inside = 0;
  ASSERT_OK(cuMemAllocAsync(&outside, kBlock, stream));
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_OK(cuMemAllocAsync(&inside, kBlock, stream));
  EXPECT_OK(cuMemFreeAsync(inside, stream));
  EXPECT_FAILS(cuMemFreeAsync(outside, stream));
  EndAndDiscard(stream);
  EXPECT_OK(cuMemFreeAsync(outside, stream));
}

}  // namespace
}  // namespace contract
