// Green contexts, which are shares of the primary one.

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

struct Green {
  Green() {
    CUdevResource multiprocessors{};
    CUdevResourceDesc description = nullptr;
    OK(cuInit(0));
    OK(cuDeviceGetDevResource(0, &multiprocessors, CU_DEV_RESOURCE_TYPE_SM));
    OK(cuDevResourceGenerateDesc(&description, &multiprocessors, 1));
    OK(cuGreenCtxCreate(&handle, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    OK(cuCtxFromGreenCtx(&context, handle));
    OK(cuGreenCtxStreamCreate(&stream, handle, CU_STREAM_NON_BLOCKING, 0));
  }

  CUgreenCtx handle = nullptr;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
};

// An event for the whole primary context would cover the capturing stream.
void NothingSpoilsAGreenContextsCapture() {
  UsePrimaryContext();
  const Green green;
  const CUdeviceptr block = Allocate(kMiB);
  OK(cuStreamBeginCapture(green.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(cuMemsetD8Async(block, 1, 64, green.stream));
  TemptToMark();
  CUgraph graph = nullptr;
  OK(cuStreamEndCapture(green.stream, &graph));

  OK(cuStreamBeginCapture(green.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(cuGreenCtxDestroy(green.handle));
  // Before CUDA 13.2, cuda.h promises an error for a stream that outlives its green context.
  int version = 0;
  OK(cuDriverGetVersion(&version));
  if (version >= 13020) OK(cuStreamDestroy(green.stream));
  ExpectFreeToWait();
}

void AGreenContextsBlocksLastAsLongAsThePrimaryOne() {
  const Green first;
  const Green last;
  OK(cuCtxSetCurrent(first.context));
  const CUdeviceptr block = Allocate(8 * kMiB);
  OK(cuMemFree(Allocate(kMiB)));
  OK(cuCtxSetCurrent(last.context));
  OK(cuGreenCtxDestroy(first.handle));
  ExpectUsable(block);

  OK(cuCtxSetCurrent(nullptr));
  OK(cuGreenCtxDestroy(last.handle));
  UsePrimaryContext();
  GIVES(CUDA_ERROR_INVALID_VALUE, cuMemFree(block));
  ExpectFreeToWait();
}

const Group kGreenContexts = {
    {"nothing_spoils_a_green_contexts_capture", NothingSpoilsAGreenContextsCapture},
    {"a_green_contexts_blocks_last_as_long_as_the_primary_one",
     AGreenContextsBlocksLastAsLongAsThePrimaryOne}};

}  // namespace
}  // namespace scenarios
