#pragma once

#include <atomic>
#include <optional>
#include <span>

#include "absl/container/btree_map.h"
#include "absl/status/status.h"
#include "allocator/address_space.h"
#include "base/mutex.h"
#include "base/units.h"
#include "driver/device_driver.h"

namespace gpumem {

// Keeps the addresses just past each run of mapped pages readable. Vectorised kernels and TMA
// descriptors read a little beyond their tensors, which PyTorch's large segments usually forgive.
// A guard is a second mapping of the run's last page, and so takes no memory. Where the gap is too
// short for that, it maps one smallest page that all such guards share. A guard that cannot be had
// is left out.
//
// Thread-safe. Its calls reach the driver, so the arena makes them with its lock released.
class Guards {
 public:
  struct MappedPage {
    Range range;
    std::optional<uint64_t> handle;  // None if it is to get no guard.
  };

  Guards(DeviceDriver& driver, const AddressSpace& addresses)
      : driver_(driver), addresses_(addresses) {}

  // Takes the guards out of the way of `pages`, which ascend with no gap and are about to be
  // mapped. If it succeeds, NoteUnmapped must be told of each that is not mapped, or no longer is.
  absl::Status Claim(std::span<const MappedPage> pages);
  // These two add the guards that the change calls for. `has_room`: the shared page may be created.
  void NoteMapped(Range range, bool has_room);
  void NoteUnmapped(Range range, bool has_room);
  // For pages that have left those addresses, and so may be released before they are unmapped.
  void ForgetHandles(Range range);

  // The first removes those that a failed call has left behind, and the second those that need
  // the shared page.
  void RemoveStrays();
  void RemoveShared();

  bool AnyWithin(Range range) const;
  // These take no lock. The second counts the guards ever mapped.
  Bytes held() const { return held_; }
  int64_t added() const { return added_; }
  bool any_stray() const { return any_stray_; }

 private:
  struct Guard {
    Address end;
    bool is_shared = false;
    bool is_stray = false;  // Its run has gone.
  };

  // Adds one after the page that ends at `address`, if there is one and it ends a run.
  void AddAt(Address address, bool has_room) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status RemoveAt(Address address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseIfUnused() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  DeviceDriver& driver_;
  const AddressSpace& addresses_;
  mutable Mutex mutex_;  // Held across the driver calls for guards, and no others.
  absl::btree_map<Address, MappedPage> pages_by_end_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<Address, Guard> guards_ ABSL_GUARDED_BY(mutex_);
  int64_t sharing_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Page> shared_page_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> any_stray_ = false;
  std::atomic<Bytes> held_;
  std::atomic<int64_t> added_ = 0;
};

}  // namespace gpumem
