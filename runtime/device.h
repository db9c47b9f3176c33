#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "allocator/arena.h"
#include "base/mutex.h"
#include "driver/context_table.h"
#include "driver/cuda_device.h"
#include "policies/amount.h"
#include "runtime/lent_pages.h"

namespace gpumem {

// A cap on what the process holds of a device.
struct Limit {
  Bytes bytes;
  std::string origin;  // "GPUMEM_LIMIT", or the framework's own name for its setting.
  bool from_framework = false;
};

// What the process has on one GPU: its arena, if it has one, and what it holds beside it.
// Thread-safe.
class Device {
 public:
  Device(ContextTable& contexts, int ordinal, std::optional<Amount> limit);

  int ordinal() const { return ordinal_; }
  Bytes total() const { return total_; }
  // "GPU 0 (NVIDIA H100, 80 GiB)"
  std::string Describe() const;

  // Null until OpenArena has succeeded.
  Arena* arena() const { return open_arena_.load(std::memory_order_acquire); }
  bool refused() const { return refused_; }
  // Whether other processes can map the arena's pages.
  bool exportable() const { return exportable_; }
  LentPages& lent_pages() { return lent_pages_; }
  // What the program has freed and other processes still have open: blocks, which are part of Held,
  // and pages that the arena has released, which are not.
  Bytes LentBlocks() const { return arena() == nullptr ? Bytes() : arena()->lent(); }
  Bytes Lent() const { return LentBlocks() + lent_pages_.released(); }

  // Probes the device and creates the arena. Returns whether this call did. The platform's refusal
  // is an error once, and sets refused(); a full device is kResourceExhausted each time.
  absl::StatusOr<bool> OpenArena(CudaContext& context);

  // Opens the arena's present and future pages to `peer`.
  absl::Status AddPeer(int peer);
  // Whether `other` is this device, or a peer that has been added.
  bool IsOpenTo(int other) const { return other == ordinal_ || (open_to_ >> other & 1) != 0; }

  // GPUMEM_LIMIT covers all that the process holds, and shows in its memory queries. A framework's
  // cap covers the arena and that framework's own memory, and does not show.
  void SetFrameworkCap(std::optional<Bytes> cap, std::string origin);
  // Whichever of the two leaves the arena less.
  std::optional<Limit> limit() const;
  // The driver's figures, as they would be on a card of GPUMEM_LIMIT's size.
  Bytes visible_total() const { return std::min(total_, hard_limit_.value_or(total_)); }
  DeviceMemory WithinLimit(DeviceMemory memory) const;

  // Runs a driver call that takes `size` outside the arena, and adds that to the forwarded bytes if
  // it succeeds. Over GPUMEM_LIMIT, fails as a full device would.
  CUresult ForwardWithinLimit(Bytes size, absl::FunctionRef<CUresult()> allocate);
  // Memory held outside the arena, as the driver's calls and a framework's own counter show it.
  void AddForwarded(Bytes change);
  Bytes forwarded() const { return Bytes(forwarded_); }
  void SetFrameworkReserved(Bytes reserved);

  Bytes Held() const;
  Bytes PeakHeld() const { return Bytes(peak_held_); }
  // Call after each allocation, and anything else that may have raised Held.
  void UpdatePeak();
  // The most that was live in the arena since the last call; zero if nothing was allocated.
  Bytes TakeLivePeak();
  // What the driver has left for all processes, if it can say.
  std::optional<Bytes> Free() const;
  // Held, plus what is free within the limit. The last known figure, if the driver cannot say.
  std::optional<Bytes> Usable();

 private:
  Bytes Outside() const;
  // What GPUMEM_LIMIT leaves for the arena, and what both caps do.
  std::optional<Bytes> RoomUnderHardLimit() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(limit_mutex_);
  std::optional<Bytes> RoomForArena() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(limit_mutex_);
  void LimitArena() ABSL_EXCLUSIVE_LOCKS_REQUIRED(limit_mutex_);

  ContextTable& contexts_;
  const int ordinal_;
  const Bytes total_;
  const std::optional<Bytes> hard_limit_;

  LentPages lent_pages_;

  Mutex setup_mutex_;  // Nothing that allocates from an open arena takes it.
  std::vector<int> peers_ ABSL_GUARDED_BY(setup_mutex_);
  std::optional<CudaDevice> driver_ ABSL_GUARDED_BY(setup_mutex_);
  std::optional<Arena> arena_ ABSL_GUARDED_BY(setup_mutex_);
  std::atomic<Arena*> open_arena_ = nullptr;
  std::atomic<bool> refused_ = false;
  std::atomic<bool> exportable_ = false;
  std::atomic<uint64_t> open_to_ = 0;  // A bit for each peer, set once every page is open to it.

  mutable Mutex limit_mutex_;  // Comes after setup_mutex_. Never held during a driver call.
  std::optional<Limit> framework_cap_ ABSL_GUARDED_BY(limit_mutex_);
  Bytes being_forwarded_ ABSL_GUARDED_BY(limit_mutex_);

  std::atomic<int64_t> forwarded_ = 0;
  std::atomic<int64_t> framework_reserved_ = 0;
  std::atomic<int64_t> peak_held_ = 0;
  std::atomic<int64_t> live_peak_ = 0;
  std::atomic<int64_t> last_usable_ = 0;
};

}  // namespace gpumem
