#pragma once

#include <cinttypes>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "simulator/common/text.h"
#include "simulator/model/refusal.h"

namespace gpusim {

// Each kind has its own range of handle values, so a handle of the wrong kind is never valid.
enum class HandleKind {
  kContext = 1,
  kStream,
  kEvent,
  kPool,
  kGraph,
  kGraphExec,
  kModule,
  kLibrary,
  kGreenContext
};

constexpr uintptr_t FirstHandle(HandleKind kind) { return static_cast<uintptr_t>(kind) << 56; }

// Gives objects opaque handles. Like the real driver, it reuses a handle at once.
template <typename Handle, typename Object>
class HandleTable {
 public:
  HandleTable(HandleKind kind, const char* noun) : first_(FirstHandle(kind)), noun_(noun) {}

  Handle Add(std::shared_ptr<Object> object) {
    if (vacant_.empty()) {
      vacant_.push_back(objects_.size());
      objects_.emplace_back();
    }
    const size_t index = vacant_.back();
    vacant_.pop_back();
    objects_[index] = std::move(object);
    return reinterpret_cast<Handle>(first_ + index * kStride);
  }

  // Hardware may crash on a stale handle, so using one is a violation as well as an error.
  const std::shared_ptr<Object>& Get(Handle handle,
                                     CUresult otherwise = CUDA_ERROR_INVALID_HANDLE) const {
    const size_t index = IndexOf(handle);
    if (index < objects_.size() && objects_[index]) return objects_[index];
    if (handle != nullptr) {
      ReportViolation(Format("stale handle: %p is not a live %s", handle, noun_));
    }
    Refuse(otherwise);
  }

  std::shared_ptr<Object> Remove(Handle handle, CUresult otherwise = CUDA_ERROR_INVALID_HANDLE) {
    Get(handle, otherwise);
    vacant_.push_back(IndexOf(handle));
    return std::move(objects_[vacant_.back()]);
  }

  template <typename Predicate>
  void RemoveIf(Predicate matches) {
    for (size_t index = 0; index < objects_.size(); ++index) {
      if (!objects_[index] || !matches(*objects_[index])) continue;
      objects_[index].reset();
      vacant_.push_back(index);
    }
  }

  size_t live_count() const { return objects_.size() - vacant_.size(); }

 private:
  static constexpr uintptr_t kStride = 64;

  size_t IndexOf(Handle handle) const {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(handle) - first_;
    return offset % kStride == 0 ? offset / kStride : SIZE_MAX;
  }

  uintptr_t first_;
  const char* noun_;
  std::vector<std::shared_ptr<Object>> objects_;
  std::vector<size_t> vacant_;
};

}  // namespace gpusim
