#include "runtime/device.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "driver/cuda_api.h"
#include "driver/probe.h"
#include "runtime/framework_call.h"

namespace gpumem {
namespace {

Bytes TotalMemory(int ordinal) {
  size_t total = 0;
  Cuda().DeviceTotalMem(&total, ordinal);
  return Bytes::FromSize(total);
}

void Raise(std::atomic<int64_t>& peak, Bytes value) {
  int64_t known = peak.load(std::memory_order_relaxed);
  while (value.count() > known && !peak.compare_exchange_weak(known, value.count())) {
  }
}

}  // namespace

Device::Device(ContextTable& contexts, int ordinal, std::optional<Amount> limit)
    : contexts_(contexts),
      ordinal_(ordinal),
      total_(TotalMemory(ordinal)),
      hard_limit_(limit ? std::optional(limit->Of(total_)) : std::nullopt) {}

std::string Device::Describe() const {
  std::array<char, 128> name{};
  Cuda().DeviceGetName(name.data(), name.size() - 1, ordinal_);
  return absl::StrCat("GPU ", ordinal_, " (", Printable(name.data()), ", ", Format(total_), ")");
}

absl::StatusOr<bool> Device::OpenArena(CudaContext& context) {
  const MutexLock lock(setup_mutex_);
  if (arena_ || refused_) return false;

  const absl::StatusOr<PageFeatures> support = ProbeDevice(context);
  if (!support.ok()) {
    refused_ = !absl::IsResourceExhausted(support.status());
    return support.status();
  }
  driver_.emplace(contexts_, ordinal_, *support,
                  [this](uint64_t page) { lent_pages_.Recall(page); });
  exportable_ = support->exportable;
  for (const int peer : peers_) driver_->AddPeer(peer);
  arena_.emplace(*driver_, total_);
  const MutexLock limit_lock(limit_mutex_);
  arena_->SetLimit(RoomForArena());
  open_arena_ = &*arena_;
  return true;
}

absl::Status Device::AddPeer(int peer) {
  const MutexLock lock(setup_mutex_);
  if (IsOpenTo(peer)) return absl::OkStatus();
  peers_.push_back(peer);
  if (driver_) driver_->AddPeer(peer);
  const auto grant = [peer](Range run) { return GrantAccessTo(uint64_t{1} << peer, run); };
  absl::Status status = arena_ ? arena_->GrantAccessAgain(grant) : absl::OkStatus();
  if (status.ok()) open_to_ |= uint64_t{1} << peer;
  return status;
}

void Device::SetFrameworkCap(std::optional<Bytes> cap, std::string origin) {
  const MutexLock lock(limit_mutex_);
  framework_cap_.reset();
  if (cap) framework_cap_ = {*cap, std::move(origin), /*from_framework=*/true};
  LimitArena();
}

std::optional<Limit> Device::limit() const {
  const MutexLock lock(limit_mutex_);
  if (!hard_limit_ || RoomUnderHardLimit() != RoomForArena()) return framework_cap_;
  return Limit{*hard_limit_, "GPUMEM_LIMIT"};
}

std::optional<Bytes> Device::RoomUnderHardLimit() const {
  if (!hard_limit_) return std::nullopt;
  return std::max(*hard_limit_ - RoundUp(Outside() + being_forwarded_, Page::kSmallest), Bytes());
}

std::optional<Bytes> Device::RoomForArena() const {
  const std::optional<Bytes> hard = RoomUnderHardLimit();
  if (!framework_cap_) return hard;
  const Bytes capped = std::max(framework_cap_->bytes - Bytes(framework_reserved_), Bytes());
  return std::min(capped, hard.value_or(capped));
}

void Device::LimitArena() {
  if (arena() != nullptr) arena()->SetLimit(RoomForArena());
}

DeviceMemory Device::WithinLimit(DeviceMemory memory) const {
  if (!hard_limit_) return memory;
  return {std::clamp(*hard_limit_ - Held(), Bytes(), memory.free),
          std::min(memory.total, *hard_limit_)};
}

CUresult Device::ForwardWithinLimit(Bytes size, absl::FunctionRef<CUresult()> allocate) {
  const Bytes frameworks = FrameworkCall::IsUnderWay() ? size : Bytes();
  {
    // The arena is held back first, so that it cannot grow into the same room meanwhile.
    const MutexLock lock(limit_mutex_);
    if (hard_limit_ && size > *hard_limit_ - being_forwarded_ - Held()) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (framework_cap_ && frameworks > Bytes()) {
      const Bytes in_arena = arena() == nullptr ? Bytes() : arena()->held();
      if (size > framework_cap_->bytes - Bytes(framework_reserved_) - in_arena) {
        return CUDA_ERROR_OUT_OF_MEMORY;
      }
    }
    being_forwarded_ += size;
    framework_reserved_ += frameworks.count();
    LimitArena();
  }
  const CUresult result = allocate();
  const MutexLock lock(limit_mutex_);
  being_forwarded_ -= size;
  if (result == CUDA_SUCCESS) {
    forwarded_ += size.count();
  } else {
    framework_reserved_ -= frameworks.count();
  }
  LimitArena();
  UpdatePeak();
  return result;
}

void Device::AddForwarded(Bytes change) {
  const MutexLock lock(limit_mutex_);
  forwarded_ += change.count();
  if (FrameworkCall::IsUnderWay()) framework_reserved_ += change.count();
  LimitArena();
  UpdatePeak();
}

void Device::SetFrameworkReserved(Bytes reserved) {
  if (framework_reserved_.exchange(reserved.count()) == reserved.count()) return;
  const MutexLock lock(limit_mutex_);
  LimitArena();
  UpdatePeak();
}

// A framework's segments usually come through the forwarded calls, so a sum would count them twice.
Bytes Device::Outside() const {
  return Bytes(std::max(forwarded_.load(), framework_reserved_.load()));
}

Bytes Device::Held() const { return arena() == nullptr ? Outside() : Outside() + arena()->held(); }

void Device::UpdatePeak() {
  Raise(peak_held_, Held());
  if (arena() != nullptr) Raise(live_peak_, arena()->allocated());
}

Bytes Device::TakeLivePeak() { return Bytes(live_peak_.exchange(0)); }

std::optional<Bytes> Device::Free() const {
  const absl::StatusOr<DeviceMemory> memory = QueryMemory(contexts_, ordinal_);
  return memory.ok() ? std::optional(memory->free) : std::nullopt;
}

std::optional<Bytes> Device::Usable() {
  if (const std::optional<Bytes> free = Free()) {
    const std::optional<Limit> cap = limit();
    last_usable_ = std::min(Held() + *free, cap ? cap->bytes : total_).count();
  }
  return last_usable_ > 0 ? std::optional(Bytes(last_usable_)) : std::nullopt;
}

}  // namespace gpumem
