#include "driver/cuda_context.h"

#include <mutex>
#include <utility>

#include "driver/cuda_api.h"

namespace gpumem {

DriverScope::DriverScope(CUcontext context)
    : relaxed_(Cuda().ThreadExchangeStreamCaptureMode(&callers_mode_) == CUDA_SUCCESS) {
  if (context != nullptr) pushed_ = Cuda().CtxPushCurrent(context);
}

absl::Status DriverScope::status() const {
  return Check(pushed_.value_or(CUDA_SUCCESS), "cuCtxPushCurrent");
}

DriverScope::~DriverScope() {
  CUcontext popped = nullptr;
  if (pushed_ == CUDA_SUCCESS) Cuda().CtxPopCurrent(&popped);
  if (relaxed_) Cuda().ThreadExchangeStreamCaptureMode(&callers_mode_);
}

// Owns an event, and returns it to its context's spares. A destroyed context has no work left, and
// has taken its events with it.
class CudaContext::Event final : public Marker {
 public:
  Event(std::shared_ptr<CudaContext> context, CUevent event)
      : context_(std::move(context)), event_(event) {}
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() override {
    const MutexLock lock(context_->spare_events_mutex_);
    context_->spare_events_.push_back(event_);
  }

  bool Reached() override {
    if (reached_) return true;
    const std::shared_lock lock(context_->state_, std::try_to_lock);
    if (!lock.owns_lock()) return false;
    if (!context_->alive()) return true;
    const DriverScope scope(context_->handle());
    if (Cuda().EventQuery(event_) == CUDA_SUCCESS) reached_ = true;
    return reached_;
  }

  // Takes no lock: a capture must be able to begin while this blocks.
  absl::Status Wait() override {
    if (reached_ || !context_->alive()) return absl::OkStatus();
    const DriverScope scope(context_->handle());
    const CUresult result = Cuda().EventSynchronize(event_);
    if (result == CUDA_SUCCESS) reached_ = true;
    return Check(result, "cuEventSynchronize");
  }

 private:
  const std::shared_ptr<CudaContext> context_;
  CUevent event_;
  std::atomic<bool> reached_ = false;
};

absl::StatusOr<CUevent> CudaContext::TakeEvent() {
  CUevent event = nullptr;
  {
    const MutexLock lock(spare_events_mutex_);
    if (!spare_events_.empty()) {
      event = spare_events_.back();
      spare_events_.pop_back();
      return event;
    }
  }
  const CUresult result = Cuda().EventCreate(&event, CU_EVENT_DISABLE_TIMING);
  if (result != CUDA_SUCCESS) return Check(result, "cuEventCreate");
  return event;
}

absl::StatusOr<std::shared_ptr<Marker>> CudaContext::Mark(std::optional<CUstream> stream) {
  const std::shared_lock lock(state_);
  if (!alive()) return std::make_shared<Event>(shared_from_this(), nullptr);
  if (captures_ > 0) return absl::UnavailableError("a graph is being captured");

  const DriverScope scope(handle_);
  if (absl::Status status = scope.status(); !status.ok()) return status;
  const absl::StatusOr<CUevent> event = TakeEvent();
  if (!event.ok()) return event.status();
  auto marker = std::make_shared<Event>(shared_from_this(), *event);
  absl::Status recorded = stream
                              ? Check(Cuda().EventRecord(*event, *stream), "cuEventRecord")
                              : Check(Cuda().CtxRecordEvent(handle_, *event), "cuCtxRecordEvent");
  if (!recorded.ok()) return recorded;
  return marker;
}

void CudaContext::EnterCapture() {
  const std::unique_lock lock(state_);
  ++captures_;
}

void CudaContext::LeaveCapture() {
  const std::unique_lock lock(state_);
  --captures_;
}

bool CudaContext::MaybeDestroy(absl::FunctionRef<bool()> call) {
  const std::unique_lock lock(state_);
  if (call()) alive_ = false;
  return !alive();
}

}  // namespace gpumem
