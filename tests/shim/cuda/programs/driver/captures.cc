// Graph captures, which nothing that the program may do meanwhile must spoil.

#include <thread>

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

CUgraph EndCapture(CUstream stream) {
  CUgraph graph = nullptr;
  OK(cuStreamEndCapture(stream, &graph));
  return graph;
}

void Launch(CUgraph graph, CUstream stream) {
  CUgraphExec runnable = nullptr;
  OK(cuGraphInstantiate(&runnable, graph, 0));
  OK(cuGraphLaunch(runnable, stream));
}

void Follow(CUstream follower, CUstream leader, CUevent event) {
  OK(cuEventRecord(event, leader));
  OK(cuStreamWaitEvent(follower, event, 0));
}

CUevent NewEvent() {
  CUevent event = nullptr;
  OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

// The first round also holds the process's first allocation.
void NoThreadSpoilsACapture() {
  CUcontext context = UsePrimaryContext();
  CUstream blocking = nullptr;
  OK(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
  for (const auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                          CU_STREAM_CAPTURE_MODE_RELAXED}) {
    for (CUstream stream : {blocking, NewStream(), CU_STREAM_PER_THREAD}) {
      OK(cuStreamBeginCapture(stream, mode));
      std::thread([&] {
        OK(cuCtxSetCurrent(context));
        TemptToMark();
      }).join();
      TemptToMark();
      EndCapture(stream);
      TemptToMark();
    }
  }
  ExpectFreeToWait();
}

void ACaptureSpreadsToAnotherDevice() {
  RequireTwoDevices();
  UsePrimaryContext(0);
  CUstream origin = NewStream();
  CUevent forked = NewEvent();
  UsePrimaryContext(1);
  CUstream guest = NewStream();
  CUevent joined = NewEvent();
  const CUdeviceptr target = Allocate(kMiB);

  OK(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  Follow(guest, origin, forked);
  OK(cuMemsetD8Async(target, 5, kMiB, guest));
  TemptToMark();
  Follow(origin, guest, joined);
  EndCapture(origin);
  ExpectFreeToWait();
}

void ACaptureLeavesOtherDevicesAlone() {
  RequireTwoDevices();
  UsePrimaryContext(0);
  CUstream origin = NewStream();
  UsePrimaryContext(1);
  OK(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_RELAXED));
  Follow(NewStream(), NewStream(), NewEvent());
  ExpectFreeToWait();
  EndCapture(origin);
}

void ACapturedBlockBelongsToItsGraph() {
  UsePrimaryContext();
  CUstream stream = NewStream();
  const CUdeviceptr copy = Allocate(kMiB);
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  const CUdeviceptr scratch = AllocateOn(stream, kMiB);
  const CUdeviceptr result = AllocateOn(stream, kMiB);
  OK(cuMemsetD8Async(scratch, 7, kMiB, stream));
  OK(cuMemcpyDtoDAsync(result, scratch, kMiB, stream));
  OK(cuMemFreeAsync(scratch, stream));
  CUgraph graph = EndCapture(stream);
  size_t nodes = 0;
  OK(cuGraphGetNodes(graph, nullptr, &nodes));
  CHECK(nodes == 5);

  Launch(graph, stream);
  OK(cuMemcpyDtoDAsync(copy, result, kMiB, stream));
  OK(cuMemFreeAsync(result, stream));
  CHECK(Read(copy, kMiB, stream) == std::vector<char>(kMiB, 7));
}

void ACaptureCannotFreeAnOrdinaryBlock() {
  UsePrimaryContext();
  CUstream stream = NewStream();
  const CUdeviceptr block = AllocateOn(stream, kMiB);
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  GIVES(CUDA_ERROR_INVALID_VALUE, cuMemFreeAsync(block, stream));
  CUgraph graph = nullptr;
  cuStreamEndCapture(stream, &graph);  // Whether that spoilt it is not documented.
  ExpectUsable(block, stream);
  OK(cuMemFreeAsync(block, stream));
}

void AFailedCaptureIsOver() {
  UsePrimaryContext();
  CUstream stream = NewStream();
  CHECK(cuStreamBeginCapture(CU_STREAM_LEGACY, CU_STREAM_CAPTURE_MODE_GLOBAL) != CUDA_SUCCESS);
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK(cuStreamSynchronize(stream) != CUDA_SUCCESS);
  CUgraph graph = nullptr;
  GIVES(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(stream, &graph));
  ExpectFreeToWait();
}

void TheFirstCaptureCallStillWorks() {
  UsePrimaryContext();
  CUstream stream = NewStream();
  OK(Abi<CUstream>("cuStreamBeginCapture", 10000)(stream));
  TemptToMark();
  EndCapture(stream);
  OK(Abi<CUstream>("cuStreamDestroy", 2000)(stream));
}

const Group kCaptures = {
    {"the_first_capture_call_still_works", TheFirstCaptureCallStillWorks},
    {"no_thread_spoils_a_capture", NoThreadSpoilsACapture},
    {"a_capture_spreads_to_another_device", ACaptureSpreadsToAnotherDevice},
    {"a_capture_leaves_other_devices_alone", ACaptureLeavesOtherDevicesAlone},
    {"a_captured_block_belongs_to_its_graph", ACapturedBlockBelongsToItsGraph},
    {"a_capture_cannot_free_an_ordinary_block", ACaptureCannotFreeAnOrdinaryBlock},
    {"a_failed_capture_is_over", AFailedCaptureIsOver}};

}  // namespace
}  // namespace scenarios
