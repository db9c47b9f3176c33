// The contract for cuCtxRecordEvent, on which the arena's safety rests: the event is not reached
// while any stream of the context has earlier work. These tests need work that stays pending, so on
// the simulator they need --strict.

#include <chrono>
#include <functional>
#include <thread>

#include "tests/simulator/contract.h"
#include "tests/simulator/spinner.h"

namespace contract {
namespace {

class Fence : public DriverTest {
 protected:
  // Only a failing test leaves the kernel running for so long.
  static constexpr std::chrono::seconds kLongestHold{5};

  void SetUp() override {
    DriverTest::SetUp();
    ASSERT_OK(spinner.Load());
  }

  // `hold` starts the spinner, in the current context or in a green one that is part of `whole`.
  void ExpectToCover(CUcontext whole, const std::function<void()>& hold) {
    ASSERT_OK(cuCtxPushCurrent(whole));
    CUevent fence = NewEvent();
    ASSERT_OK(cuCtxPopCurrent(nullptr));
    hold();
    // From another thread, whose per-thread stream is another one.
    std::thread([&] {
      EXPECT_OK(cuCtxSetCurrent(whole));
      EXPECT_OK(cuCtxRecordEvent(whole, fence));
    }).join();
    // An event that waits for nothing is reached within microseconds.
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    EXPECT_EQ(cuEventQuery(fence), CUDA_ERROR_NOT_READY);
    spinner.Stop();
    EXPECT_OK(cuEventSynchronize(fence));
  }

  void ExpectToCover(CUstream stream) {
    ExpectToCover(context, [&] { EXPECT_OK(spinner.Start(stream, kLongestHold)); });
    EXPECT_OK(cuStreamQuery(stream));
  }

  Spinner spinner;
};

// The control: the others would pass on a device that reaches no event while a kernel runs.
TEST_F(Fence, AnotherStreamsEventIsReachedMeanwhile) {
  CUstream held = NewStream();
  CUstream other = NewStream();
  CUevent event = NewEvent();
  ASSERT_OK(spinner.Start(held, kLongestHold));
  EXPECT_OK(cuEventRecord(event, other));
  EXPECT_OK(cuEventSynchronize(event));
  EXPECT_EQ(cuStreamQuery(held), CUDA_ERROR_NOT_READY);
  spinner.Stop();
}

TEST_F(Fence, CoversTheLegacyStream) { ExpectToCover(CU_STREAM_LEGACY); }
TEST_F(Fence, CoversAPerThreadStream) { ExpectToCover(CU_STREAM_PER_THREAD); }
TEST_F(Fence, CoversABlockingStream) { ExpectToCover(NewStream(CU_STREAM_DEFAULT)); }
TEST_F(Fence, CoversANonBlockingStream) { ExpectToCover(NewStream()); }

TEST_F(Fence, CoversAStreamOfHighPriority) {
  CUstream stream = nullptr;
  ASSERT_OK(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, -1));
  ExpectToCover(stream);
}

TEST_F(Fence, CoversTheLastOfManyStreams) {
  for (int i = 0; i < 200; ++i) NewStream();
  ExpectToCover(NewStream());
}

TEST_F(Fence, CoversADestroyedStream) {
  ExpectToCover(context, [&] {
    CUstream stream = NewStream();
    EXPECT_OK(spinner.Start(stream, kLongestHold));
    EXPECT_OK(cuStreamDestroy(stream));
  });
}

TEST_F(Fence, CoversAGraphsLaunch) {
  CUstream stream = NewStream();
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ASSERT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_OK(spinner.Start(stream, kLongestHold));
  ASSERT_OK(cuStreamEndCapture(stream, &graph));
  ASSERT_OK(cuGraphInstantiate(&executable, graph, 0));
  ExpectToCover(context, [&] { EXPECT_OK(cuGraphLaunch(executable, stream)); });
  EXPECT_OK(cuGraphExecDestroy(executable));
  EXPECT_OK(cuGraphDestroy(graph));
}

TEST_F(Fence, ThePrimaryContextsCoversAGreenContextsStream) {
  CUcontext primary = nullptr;
  CUdevResource multiprocessors{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUcontext part = nullptr;
  CUstream stream = nullptr;
  ASSERT_OK(cuDevicePrimaryCtxRetain(&primary, 0));
  ASSERT_OK(cuDeviceGetDevResource(0, &multiprocessors, CU_DEV_RESOURCE_TYPE_SM));
  ASSERT_OK(cuDevResourceGenerateDesc(&description, &multiprocessors, 1));
  ASSERT_OK(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  ASSERT_OK(cuCtxFromGreenCtx(&part, green));
  ASSERT_OK(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
  ASSERT_OK(cuCtxPushCurrent(part));
  ASSERT_OK(spinner.Load());

  ExpectToCover(primary, [&] { EXPECT_OK(spinner.Start(stream, kLongestHold)); });
  EXPECT_OK(cuStreamQuery(stream));

  EXPECT_OK(cuCtxPopCurrent(nullptr));
  EXPECT_OK(cuStreamDestroy(stream));
  EXPECT_OK(cuGreenCtxDestroy(green));
  EXPECT_OK(cuDevicePrimaryCtxRelease(0));
}

}  // namespace
}  // namespace contract
