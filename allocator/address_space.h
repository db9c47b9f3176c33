#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "absl/status/statusor.h"
#include "base/units.h"
#include "driver/device_driver.h"

namespace gpumem {

// Whether it was addresses that ran out, rather than memory.
bool IsOutOfAddresses(const absl::Status& status);

// The address ranges reserved for one arena. Thread-safe and lock-free, since every free in the
// process asks Contains, in forked children too.
class AddressSpace {
 public:
  AddressSpace(DeviceDriver& driver, Bytes usual_size) : driver_(driver), usual_size_(usual_size) {}

  // Reserves the usual size, or less where the platform is short of addresses, and returns at
  // least `needed` of it. The result touches no other, so no block spans two.
  absl::StatusOr<Range> Grow(Bytes needed);
  // What Grow has returned, and is not forgotten.
  std::vector<Range> Usable() const;
  // These two undo one Grow. Only the second calls the driver. The first gives false if `usable` is
  // not, or no longer, one of its ranges.
  bool Forget(Range usable);
  void GiveBack(Range usable);

  bool Contains(Address address) const;

 private:
  struct Slot {
    std::atomic<Address> begin;  // Null while the slot is vacant.
    std::atomic<Address> end;    // Set last and cleared first; null, the slot contains nothing.
  };

  bool Remember(Range reserved);

  DeviceDriver& driver_;
  const Bytes usual_size_;
  std::array<Slot, 256> slots_{};
  std::atomic<size_t> slots_used_ = 0;  // Those after them have never been.
};

}  // namespace gpumem
