// Streams and events.

#include <algorithm>

#include "simulator/driver/card_limits.h"
#include "simulator/driver/entry.h"
#include "simulator/driver/progress.h"

namespace gpusim {
namespace {

Stream& ObservableStream(Model& model, CUstream handle) {
  Stream& stream = model.contexts.GetStream(handle);
  model.captures.RequireNotCapturing(stream);
  model.captures.RequireUnsafeCallsAllowed();
  return stream;
}

Event& ObservableEvent(Model& model, CUevent handle) {
  Event& event = *model.contexts.events().Get(handle);
  Captures::RequireNotCaptured(event);
  model.captures.RequireUnsafeCallsAllowed();
  return event;
}

void Record(Model& model, CUevent event_handle, CUstream stream_handle, unsigned flags) {
  const std::shared_ptr<Event>& event = model.contexts.events().Get(event_handle);
  Stream& stream = model.contexts.GetStream(stream_handle);
  Require(event->context == stream.context, CUDA_ERROR_INVALID_HANDLE);
  if (flags == CU_EVENT_RECORD_EXTERNAL) {
    Require(stream.capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    model.captures.Issue(stream, CU_GRAPH_NODE_TYPE_EVENT_RECORD,
                         [event](Stream& target) { RecordEvent(*event, target); });
    return;
  }
  Require(flags == CU_EVENT_RECORD_DEFAULT);
  if (!model.captures.Record(*event, stream)) RecordEvent(*event, stream);
}

// The host's time between the two records: there is no device time.
bool Elapsed(Model& model, float* milliseconds, CUevent start, CUevent end) {
  Event& first = ObservableEvent(model, start);
  Event& last = ObservableEvent(model, end);
  Require(first.recorded_at && last.recorded_at &&
              ((first.flags | last.flags) & CU_EVENT_DISABLE_TIMING) == 0,
          CUDA_ERROR_INVALID_HANDLE);
  if (!Poll(first.clock, first.polls) || !Poll(last.clock, last.polls)) return false;
  Deref(milliseconds) =
      std::chrono::duration<float, std::milli>(*last.recorded_at - *first.recorded_at).count();
  return true;
}

void IssueHostWork(Model& model, CUstream handle, Effect work) {
  model.captures.Issue(model.contexts.GetStream(handle), CU_GRAPH_NODE_TYPE_HOST,
                       [&model, work = std::move(work)](Stream& stream) {
                         model.scheduler.Submit(stream, {"host function"}, work);
                         FinishWhenQuiet(stream);
                       });
}

}  // namespace

GPUSIM_EXPORT CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return Enter(__func__, [&](Model& model) {
    Require(stream != nullptr);
    *stream = model.contexts.CreateStream(Contexts::Current(), flags, 0);
  });
}

GPUSIM_EXPORT CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return Enter(__func__, [&](Model& model) {
    Require(stream != nullptr);
    *stream = model.contexts.CreateStream(Contexts::Current(), flags,
                                          std::clamp(priority, kGreatestStreamPriority, 0));
  });
}

GPUSIM_EXPORT CUresult cuStreamDestroy_v2(CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    model.captures.Abandon(*model.contexts.streams().Remove(stream));
  });
}

#undef cuStreamDestroy
GPUSIM_EXPORT CUresult cuStreamDestroy(CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    model.captures.Abandon(*model.contexts.streams().Remove(stream));
  });
}

GPUSIM_EXPORT CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return Enter(__func__, [&](Model& model) {
    const Stream& stream = model.contexts.GetStream(handle);
    // The header is silent on this; NVIDIA's CCCL guards against it (STF's get_stream_id).
    if (stream.capture) model.captures.RequireNotCapturing(stream);
    Deref(id) = stream.id();
  });
}

GPUSIM_EXPORT CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return Enter(__func__, [&](Model& model) {
    Deref(context) = model.contexts.GetStream(stream).context->handle;
  });
}

GPUSIM_EXPORT CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext* context, CUgreenCtx* green) {
  return Enter(__func__, [&](Model& model) {
    Context& made_in = *model.contexts.GetStream(stream).context;
    StoreOptional(context, made_in.whole().handle);
    StoreOptional(green, made_in.green);
  });
}

GPUSIM_EXPORT CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
  return Enter(__func__, [&](Model& model) {
    Deref(device) = model.contexts.GetStream(stream).context->device;
  });
}

GPUSIM_EXPORT CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  return Enter(__func__,
               [&](Model& model) { Deref(flags) = model.contexts.GetStream(stream).flags; });
}

GPUSIM_EXPORT CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  return Enter(__func__,
               [&](Model& model) { Deref(priority) = model.contexts.GetStream(stream).priority; });
}

GPUSIM_EXPORT CUresult cuStreamQuery(CUstream handle) {
  return EnterQuery(__func__, [&](Model& model) {
    Stream& stream = ObservableStream(model, handle);
    return Poll(WorkOf(stream), stream.polls);
  });
}

GPUSIM_EXPORT CUresult cuStreamSynchronize(CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    WorkOf(ObservableStream(model, stream)).Finish();
    model.pools.ReleaseExcess();
  });
}

GPUSIM_EXPORT CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags) {
  return Enter(__func__, [&](Model& model) {
    Stream& stream = model.contexts.GetStream(handle);
    const std::shared_ptr<Event>& event = model.contexts.events().Get(event_handle);
    if (flags == CU_EVENT_WAIT_EXTERNAL) {
      Require(stream.capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
      model.captures.Issue(stream, CU_GRAPH_NODE_TYPE_WAIT_EVENT,
                           [event](Stream& target) { OrderAfter(target, event->clock); });
      return;
    }
    Require(flags == CU_EVENT_WAIT_DEFAULT);
    if (!model.captures.Wait(stream, *event)) OrderAfter(stream, event->clock);
  });
}

GPUSIM_EXPORT CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return Enter(__func__, [&](Model& model) {
    Require(function != nullptr);
    IssueHostWork(model, stream, [=] { function(data); });
  });
}

GPUSIM_EXPORT CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void* data,
                                           unsigned flags) {
  return Enter(__func__, [&](Model& model) {
    Require(callback != nullptr && flags == 0);
    model.captures.RequireNotCapturing(model.contexts.GetStream(stream));
    IssueHostWork(model, stream, [=] { callback(stream, CUDA_SUCCESS, data); });
  });
}

GPUSIM_EXPORT CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return Enter(__func__, [&](Model& model) {
    constexpr unsigned kKnownFlags =
        CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS;
    Require(event != nullptr && (flags & ~kKnownFlags) == 0);
    Require((flags & CU_EVENT_INTERPROCESS) == 0 || (flags & CU_EVENT_DISABLE_TIMING) != 0);
    *event = model.contexts.events().Add(
        std::make_shared<Event>(Event{.context = &Contexts::Current(), .flags = flags}));
  });
}

GPUSIM_EXPORT CUresult cuEventDestroy_v2(CUevent event) {
  return Enter(__func__, [&](Model& model) { model.contexts.events().Remove(event); });
}

GPUSIM_EXPORT CUresult cuEventRecord(CUevent event, CUstream stream) {
  return Enter(__func__,
               [&](Model& model) { Record(model, event, stream, CU_EVENT_RECORD_DEFAULT); });
}

GPUSIM_EXPORT CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  return Enter(__func__, [&](Model& model) { Record(model, event, stream, flags); });
}

GPUSIM_EXPORT CUresult cuEventQuery(CUevent handle) {
  return EnterQuery(__func__, [&](Model& model) {
    Event& event = ObservableEvent(model, handle);
    return Poll(event.clock, event.polls);
  });
}

GPUSIM_EXPORT CUresult cuEventSynchronize(CUevent event) {
  return Enter(__func__, [&](Model& model) {
    ObservableEvent(model, event).clock.Finish();
    model.pools.ReleaseExcess();
  });
}

GPUSIM_EXPORT CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return EnterQuery(__func__,
                    [&](Model& model) { return Elapsed(model, milliseconds, start, end); });
}

#undef cuEventElapsedTime
GPUSIM_EXPORT CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return EnterQuery(__func__,
                    [&](Model& model) { return Elapsed(model, milliseconds, start, end); });
}

}  // namespace gpusim
