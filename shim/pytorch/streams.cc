#include "shim/pytorch/streams.h"

#include "driver/cuda_api.h"
#include "driver/stream_cache.h"

namespace gpumem::pytorch {
namespace {

std::optional<StreamId> AskDriver(ContextTable& contexts, int device, CUstream handle) {
  auto context = contexts.Current();
  if (!context.ok() || (*context)->device() != device) {
    const bool had_none = !context.ok();
    context = contexts.RetainPrimary(device);
    if (!context.ok()) return std::nullopt;
    if (had_none) Cuda().CtxSetCurrent((*context)->handle());
  }
  const DriverScope scope((*context)->handle());
  if (MayBeCapturing(handle)) return std::nullopt;
  const absl::StatusOr<CudaStream> found = contexts.Identify(handle);
  return found.ok() ? std::optional(found->stream.id) : std::nullopt;
}

}  // namespace

std::optional<StreamId> IdentifyStream(ContextTable& contexts, int device, CUstream handle) {
  static constinit thread_local StreamCache cache;
  const StreamCache::Key key{contexts.generation(), static_cast<uintptr_t>(device), handle};
  if (const std::optional<StreamId> known = cache.Find(key)) return known;
  const std::optional<StreamId> id = AskDriver(contexts, device, handle);
  if (id) cache.Add(key, *id);
  return id;
}

}  // namespace gpumem::pytorch
