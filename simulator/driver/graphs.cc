// Stream capture, and whole graphs.

#include <ranges>

#include "simulator/driver/entry.h"

namespace gpusim {
namespace {

Stream& CaptureStatus(Model& model, CUstream handle, CUstreamCaptureStatus* status) {
  Stream& stream = model.contexts.GetStream(handle);
  Require(!model.captures.IsBlockedByCapture(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  Deref(status) = CU_STREAM_CAPTURE_STATUS_NONE;
  if (stream.capture) {
    *status = stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                          : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  }
  return stream;
}

void CaptureInfo(Model& model, CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                 CUgraph* graph, const CUgraphNode** dependencies, size_t* count) {
  Stream& stream = CaptureStatus(model, handle, status);
  if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  stream.reported_dependencies.clear();
  for (const auto& [stream_id, node] : stream.frontier) {
    stream.reported_dependencies.push_back(Graphs::NodeHandle(stream.capture->graph_handle, node));
  }
  StoreOptional(id, stream.capture->id);
  StoreOptional(graph, stream.capture->graph_handle);
  StoreOptional(dependencies, stream.reported_dependencies.data());
  StoreOptional(count, stream.reported_dependencies.size());
}

void ListNodes(CUgraph graph, const auto& numbers, CUgraphNode* nodes, size_t* count) {
  const size_t total = numbers.size();
  const size_t capacity = nodes == nullptr ? 0 : Deref(count);
  for (size_t index = 0; index < capacity; ++index) {
    nodes[index] = index < total ? Graphs::NodeHandle(graph, numbers[index]) : nullptr;
  }
  Deref(count) = nodes == nullptr ? total : std::min(total, capacity);
}

}  // namespace

#undef cuStreamBeginCapture
GPUSIM_EXPORT CUresult cuStreamBeginCapture(CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    model.captures.Begin(model.contexts.GetStream(stream), CU_STREAM_CAPTURE_MODE_GLOBAL);
  });
}

GPUSIM_EXPORT CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
  return Enter(__func__,
               [&](Model& model) { model.captures.Begin(model.contexts.GetStream(stream), mode); });
}

GPUSIM_EXPORT CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph,
                                                   const CUgraphNode* dependencies,
                                                   const CUgraphEdgeData*, size_t count,
                                                   CUstreamCaptureMode mode) {
  return Enter(__func__, [&](Model& model) {
    model.graphs.CheckDependencies(graph, dependencies, count);
    Stream& origin = model.contexts.GetStream(stream);
    model.captures.Begin(origin, mode, graph);
    origin.capture->follows_nodes = count > 0;
  });
}

GPUSIM_EXPORT CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return Enter(__func__, [&](Model& model) {
    Deref(graph) = nullptr;
    *graph = model.captures.End(model.contexts.GetStream(stream));
  });
}

GPUSIM_EXPORT CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return Enter(__func__, [&](Model& model) { CaptureStatus(model, stream, status); });
}

GPUSIM_EXPORT CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                                 cuuint64_t* id, CUgraph* graph,
                                                 const CUgraphNode** dependencies, size_t* count) {
  return Enter(__func__, [&](Model& model) {
    CaptureInfo(model, stream, status, id, graph, dependencies, count);
  });
}

GPUSIM_EXPORT CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus* status,
                                                 cuuint64_t* id, CUgraph* graph,
                                                 const CUgraphNode** dependencies,
                                                 const CUgraphEdgeData** edges, size_t* count) {
  return Enter(__func__, [&](Model& model) {
    if (edges != nullptr) RefuseUnmodelled("cuStreamGetCaptureInfo with edge data");
    CaptureInfo(model, stream, status, id, graph, dependencies, count);
  });
}

GPUSIM_EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Enter(__func__, [&](Model&) { *mode = Captures::ExchangeThreadMode(Deref(mode)); });
}

GPUSIM_EXPORT CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return Enter(__func__, [&](Model& model) {
    ListNodes(graph, std::views::iota(size_t{1}, model.graphs.Get(graph)->nodes.size() + 1), nodes,
              count);
  });
}

GPUSIM_EXPORT CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return Enter(__func__, [&](Model& model) {
    ListNodes(graph, model.graphs.Get(graph)->roots, nodes, count);
  });
}

GPUSIM_EXPORT CUresult cuGraphDestroy(CUgraph graph) {
  return Enter(__func__, [&](Model& model) {
    // An ongoing capture holds the only other reference.
    Require(model.graphs.Get(graph).use_count() == 1, CUDA_ERROR_ILLEGAL_STATE);
    Require(!model.graphs.Get(graph)->is_nested);
    model.graphs.Destroy(graph);
  });
}

GPUSIM_EXPORT CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                                   unsigned long long) {
  return Enter(__func__, [&](Model& model) {
    Require(executable != nullptr);
    *executable =
        model.executables.Add(std::make_shared<Executable>(model.graphs.Instantiate(graph)));
  });
}

GPUSIM_EXPORT CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return Enter(__func__, [&](Model& model) {
    model.executables.Remove(executable, CUDA_ERROR_INVALID_VALUE);
  });
}

GPUSIM_EXPORT CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return Enter(__func__, [&](Model& model) {
    const Executable& graph = *model.executables.Get(executable, CUDA_ERROR_INVALID_VALUE);
    Stream& stream = model.contexts.GetStream(handle);
    model.captures.RequireNotCapturing(stream);
    graph.Run(stream);
  });
}

}  // namespace gpusim
