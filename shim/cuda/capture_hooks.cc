// The hooks that follow graph captures, which a fence of the arena's would spoil.

#include "driver/cuda_api.h"
#include "shim/cuda/hooks.h"

namespace gpumem::hooks {
namespace {

using Forward = DriverBlocks::Forward;

CUresult BeginCapture(CUstream stream, Forward real) {
  return Intercept(real, [&](Runtime& runtime, Forward forward) {
    const auto context = runtime.contexts().OfStream(stream);
    if (!context.ok()) return forward();
    // The last chance for a fence, without which idle memory could not be given to the graph.
    const Device* device = runtime.device((*context)->device());
    if (device != nullptr && device->arena() != nullptr) device->arena()->SetFence();
    return runtime.captures().Begin(*context, stream, forward);
  });
}

CUresult EndCapture(CUstream stream, Forward real) {
  return Intercept(real, [&](Runtime& runtime, Forward forward) {
    const auto context = runtime.contexts().OfStream(stream);
    return context.ok() ? runtime.captures().End(*context, stream, forward) : forward();
  });
}

CUresult WaitForEvent(CUstream stream, Forward real) {
  return Intercept(real, [&](Runtime& runtime, Forward forward) {
    if (!runtime.captures().any()) return forward();
    const auto context = runtime.contexts().OfStream(stream);
    return context.ok() ? runtime.captures().WaitForEvent(*context, stream, forward) : forward();
  });
}

}  // namespace

CUresult StreamBeginCaptureV1(CUstream stream) {
  return BeginCapture(stream, [&] { return Cuda().StreamBeginCaptureV1(stream); });
}

CUresult StreamBeginCaptureV1PerThread(CUstream stream) {
  return BeginCapture(PerThread(stream),
                      [&] { return Cuda().StreamBeginCaptureV1PerThread(stream); });
}

CUresult StreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return BeginCapture(stream, [&] { return Cuda().StreamBeginCapture(stream, mode); });
}

CUresult StreamBeginCapturePerThread(CUstream stream, CUstreamCaptureMode mode) {
  return BeginCapture(PerThread(stream),
                      [&] { return Cuda().StreamBeginCapturePerThread(stream, mode); });
}

CUresult StreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode* nodes,
                                   const CUgraphEdgeData* edges, size_t count,
                                   CUstreamCaptureMode mode) {
  return BeginCapture(stream, [&] {
    return Cuda().StreamBeginCaptureToGraph(stream, graph, nodes, edges, count, mode);
  });
}

CUresult StreamBeginCaptureToGraphPerThread(CUstream stream, CUgraph graph,
                                            const CUgraphNode* nodes, const CUgraphEdgeData* edges,
                                            size_t count, CUstreamCaptureMode mode) {
  return BeginCapture(PerThread(stream), [&] {
    return Cuda().StreamBeginCaptureToGraphPerThread(stream, graph, nodes, edges, count, mode);
  });
}

CUresult StreamEndCapture(CUstream stream, CUgraph* graph) {
  return EndCapture(stream, [&] { return Cuda().StreamEndCapture(stream, graph); });
}

CUresult StreamEndCapturePerThread(CUstream stream, CUgraph* graph) {
  return EndCapture(PerThread(stream),
                    [&] { return Cuda().StreamEndCapturePerThread(stream, graph); });
}

CUresult StreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return WaitForEvent(stream, [&] { return Cuda().StreamWaitEvent(stream, event, flags); });
}

CUresult StreamWaitEventPerThread(CUstream stream, CUevent event, unsigned flags) {
  return WaitForEvent(PerThread(stream),
                      [&] { return Cuda().StreamWaitEventPerThread(stream, event, flags); });
}

}  // namespace gpumem::hooks
