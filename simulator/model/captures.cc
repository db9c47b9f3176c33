#include "simulator/model/captures.h"

#include <algorithm>

namespace gpusim {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void RequireValid(CUstreamCaptureMode mode) {
  Require(mode == CU_STREAM_CAPTURE_MODE_GLOBAL || mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL ||
          mode == CU_STREAM_CAPTURE_MODE_RELAXED);
}

bool Involves(const Capture& capture, const Context& context) {
  return std::ranges::any_of(capture.streams, [&](const Stream* stream) {
    return stream->context == &context || stream->context->primary == &context;
  });
}

bool BlocksLegacyStream(const Capture& capture, const Context& context) {
  return std::ranges::any_of(capture.streams, [&](const Stream* stream) {
    return stream->context == &context && stream->is_blocking();
  });
}

bool IsJoined(const Capture& capture) {
  const Frontier& origin = capture.streams.front()->frontier;
  return std::ranges::all_of(capture.streams, [&](const Stream* stream) {
    const auto latest = stream->frontier.find(stream->id());
    if (latest == stream->frontier.end()) return true;
    const auto joined = origin.find(stream->id());
    return joined != origin.end() && joined->second == latest->second;
  });
}

[[noreturn]] void Invalidate(Capture& capture, CUresult result) {
  capture.invalidated = true;
  Refuse(result);
}

}  // namespace

template <typename Predicate>
void Captures::InvalidateAndRefuse(CUresult result, Predicate conflicts) {
  bool found = false;
  for (const auto& capture : ongoing_) {
    if (conflicts(*capture)) found = capture->invalidated = true;
  }
  Require(!found, result);
}

void Captures::Begin(Stream& stream, CUstreamCaptureMode mode, CUgraph into) {
  RequireValid(mode);
  Require(!stream.is_legacy(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
  CUgraph graph = into != nullptr ? into : graphs_.Create();
  stream.capture = std::make_shared<Capture>(Capture{.id = ++last_id_,
                                                     .mode = mode,
                                                     .thread = ThreadNumber(),
                                                     .streams = {&stream},
                                                     .graph_handle = graph,
                                                     .graph = graphs_.Get(graph),
                                                     .owns_graph = into == nullptr});
  ongoing_.push_back(stream.capture);
}

CUgraph Captures::End(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.capture;
  Require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
  if (capture->streams.front() != &stream) {
    Invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  }
  Require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == ThreadNumber(),
          CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  if (capture->invalidated || !IsJoined(*capture)) {
    Abandon(stream);
    Refuse(capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                : CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  }
  Dissolve(capture);
  return capture->graph_handle;
}

void Captures::Dissolve(const std::shared_ptr<Capture>& capture) {
  for (Stream* stream : std::exchange(capture->streams, {})) {
    stream->capture.reset();
    stream->frontier.clear();
  }
  capture->graph.reset();
  std::erase(ongoing_, capture);
}

void Captures::Abandon(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.capture;
  if (!capture) return;
  if (capture->streams.front() != &stream) {
    // A forked stream may be destroyed once it has been joined.
    const bool was_joined = IsJoined(*capture);
    std::erase(capture->streams, &stream);
    capture->invalidated |= !was_joined && IsJoined(*capture);
    stream.capture.reset();
    return;
  }
  Dissolve(capture);
  if (capture->owns_graph) graphs_.Destroy(capture->graph_handle);
}

void Captures::Abandon(const Context& context) {
  for (const auto& capture : std::vector(ongoing_)) {
    if (Involves(*capture, context)) Abandon(*capture->streams.front());
  }
}

CUstreamCaptureMode Captures::ExchangeThreadMode(CUstreamCaptureMode mode) {
  RequireValid(mode);
  return std::exchange(thread_mode, mode);
}

void Captures::AddNode(Stream& stream, Node node) {
  std::vector<Node>& nodes = stream.capture->graph->nodes;
  nodes.push_back(std::move(node));
  if (stream.frontier.empty() && !stream.capture->follows_nodes) {
    stream.capture->graph->roots.push_back(nodes.size());
  }
  stream.frontier[stream.id()] = nodes.size();
}

bool Captures::Record(Event& event, Stream& stream) {
  RequireUsable(stream);
  if (!stream.capture) return false;
  event.capture = stream.capture;
  event.frontier = stream.frontier;
  return true;
}

bool Captures::Wait(Stream& stream, const Event& event) {
  RequireUsable(stream);
  if (!event.capture) {
    if (stream.capture && event.recorded_at) {
      Invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
    return stream.capture != nullptr;
  }
  Capture& capture = *event.capture;
  Require(!capture.streams.empty(), CUDA_ERROR_CAPTURED_EVENT);
  if (stream.is_legacy()) Invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream.capture) {
    stream.capture = event.capture;
    capture.streams.push_back(&stream);
  } else if (stream.capture != event.capture) {
    stream.capture->invalidated = true;
    Invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  for (const auto& [stream_id, node] : event.frontier) {
    stream.frontier[stream_id] = std::max(stream.frontier[stream_id], node);
  }
  return true;
}

bool Captures::IsBlockedByCapture(const Stream& stream) const {
  return stream.is_legacy() && std::ranges::any_of(ongoing_, [&](const auto& capture) {
           return BlocksLegacyStream(*capture, *stream.context);
         });
}

void Captures::RequireUsable(const Stream& stream) {
  Require(!stream.capture || !stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  InvalidateAndRefuse(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, [&](const Capture& capture) {
    return stream.is_legacy() && BlocksLegacyStream(capture, *stream.context);
  });
}

void Captures::RequireNotCapturing(const Stream& stream) {
  if (stream.capture) Invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  RequireUsable(stream);
}

void Captures::RequireNotCapturing(const Context& context) {
  InvalidateAndRefuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                      [&](const Capture& capture) { return Involves(capture, context); });
}

void Captures::RequireNotCaptured(const Event& event) {
  if (event.capture) Invalidate(*event.capture, CUDA_ERROR_CAPTURED_EVENT);
}

void Captures::RequireUnsafeCallsAllowed() {
  if (ongoing_.empty() || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  InvalidateAndRefuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](const Capture& capture) {
    if (capture.thread == ThreadNumber()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

}  // namespace gpusim
