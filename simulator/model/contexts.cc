#include "simulator/model/contexts.h"

#include <array>
#include <atomic>

#include "simulator/common/exports.h"

namespace gpusim {
namespace {

// Has no destructor, because programs call CUDA from their own thread-local destructors.
struct ContextStack {
  std::array<Context*, 64> entries;
  size_t depth;
};
thread_local ContextStack stack;

Context& RequireAlive(Context& context) {
  Require(context.is_alive(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context;
}

void UpdateGrants(Context& owner) {
  *owner.grants = *Grants::ForDevice(owner.device);
  for (const Context* accessor : owner.accessors) {
    owner.grants->Set(accessor->device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  }
}

}  // namespace

uint64_t ThreadNumber() {
  static std::atomic<uint64_t> last = 0;
  thread_local const uint64_t number = ++last;
  return number;
}

Contexts::Contexts(const Devices& devices) : devices_(devices) {
  for (int device = 0; device < devices.count(); ++device) {
    primaries_.push_back(&Add(device));
    primaries_.back()->is_primary = true;
  }
}

Context& Contexts::Add(int device) {
  auto context = std::make_shared<Context>();
  context->device = devices_.Checked(device);
  context->handle = contexts_.Add(context);
  all_.push_back(context.get());
  return *context;
}

Context& Contexts::Create(int device, unsigned flags) {
  Context& context = Add(device);
  context.flags = flags;
  Activate(context);
  return context;
}

Context& Contexts::CreateGreen(Context& primary) {
  Context& context = Add(primary.device);
  context.primary = &primary;
  context.green = greens_.Add(contexts_.Get(context.handle));
  Activate(context);
  return context;
}

void Contexts::Activate(Context& context) {
  if (context.is_alive()) return;
  const uint64_t bytes = context.green == nullptr ? devices_.machine().config().context_bytes : 0;
  context.overhead.emplace(devices_.Take(context.device, bytes, Purpose::kContext));
  context.id = ++last_context_id_;
  context.legacy_stream = NewStream(context, CU_STREAM_DEFAULT);
  context.grants = Grants::ForDevice(context.device);
}

void Contexts::Deactivate(Context& context) {
  if (context.green == nullptr) {
    streams_.RemoveIf([&](const Stream& stream) { return stream.context == &context; });
  }
  events_.RemoveIf([&](const Event& event) { return event.context == &context; });
  for (Context* owner : all_) {
    if (owner->accessors.erase(&context) > 0) UpdateGrants(*owner);
  }
  context.accessors.clear();
  context.thread_streams.clear();
  context.legacy_stream.reset();
  context.overhead.reset();
}

Context& Contexts::Current() {
  Require(Top() != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  return RequireAlive(*Top());
}

Context& Contexts::Alive(CUcontext handle) const {
  return RequireAlive(*contexts_.Get(handle, CUDA_ERROR_INVALID_CONTEXT));
}

Context& Contexts::AliveOrCurrent(CUcontext handle) const {
  return handle == nullptr ? Current() : Alive(handle);
}

Context* Contexts::Top() { return stack.depth == 0 ? nullptr : stack.entries[stack.depth - 1]; }

void Contexts::Push(CUcontext handle) {
  Context& context = *contexts_.Get(handle, CUDA_ERROR_INVALID_CONTEXT);
  if (!context.is_primary && !context.is_alive()) {
    ReportViolation(Format("stale handle: %p is not a live context", handle));
    Refuse(CUDA_ERROR_INVALID_CONTEXT);
  }
  if (stack.depth == stack.entries.size()) RefuseUnmodelled("a stack of more than 64 contexts");
  stack.entries[stack.depth++] = &context;
}

Context* Contexts::Pop() { return stack.depth == 0 ? nullptr : stack.entries[--stack.depth]; }

void Contexts::SetCurrent(CUcontext handle) {
  if (handle == nullptr) {
    Pop();
    return;
  }
  Push(handle);
  if (stack.depth > 1) {
    Context* pushed = Pop();
    stack.entries[stack.depth - 1] = pushed;
  }
}

Clock Contexts::WorkOn(int device) const {
  Clock work;
  for (const Context* context : all_) {
    if (context->device == device) work.Merge(context->all_work);
  }
  return work;
}

void Contexts::EnablePeerAccess(Context& accessor, Context& owner) {
  Require(&accessor != &owner, CUDA_ERROR_INVALID_CONTEXT);
  Require(accessor.device != owner.device, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  Require(owner.accessors.insert(&accessor).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  UpdateGrants(owner);
}

void Contexts::DisablePeerAccess(Context& accessor, Context& owner) {
  Require(owner.accessors.erase(&accessor) > 0, CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
  UpdateGrants(owner);
}

std::shared_ptr<Stream> Contexts::NewStream(Context& context, unsigned flags) {
  auto stream = std::make_shared<Stream>();
  stream->context = &context;
  stream->flags = flags;
  stream->timeline = std::make_shared<Timeline>();
  stream->timeline->stream_id = ++last_stream_id_;
  return stream;
}

CUstream Contexts::CreateStream(Context& context, unsigned flags, int priority) {
  Require(flags == CU_STREAM_DEFAULT || flags == CU_STREAM_NON_BLOCKING);
  auto stream = NewStream(context, flags);
  stream->priority = priority;
  return streams_.Add(std::move(stream));
}

Stream& Contexts::GetStream(CUstream handle) {
  if (handle == nullptr) {
    handle = PerThreadDefaultStream::IsActive() ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  }
  if (handle == CU_STREAM_LEGACY) return *Current().legacy_stream;
  if (handle != CU_STREAM_PER_THREAD) {
    Stream& stream = *streams_.Get(handle);
    Require(stream.context->is_alive(), CUDA_ERROR_STREAM_DETACHED);
    return stream;
  }
  Require(Current().green == nullptr, CUDA_ERROR_INVALID_HANDLE);
  std::shared_ptr<Stream>& stream = Current().thread_streams[ThreadNumber()];
  if (!stream) stream = NewStream(Current(), CU_STREAM_DEFAULT);
  return *stream;
}

}  // namespace gpusim
