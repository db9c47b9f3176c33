// The devices as this process sees them. In the model, `device` is always the process's ordinal.

#pragma once

#include <cstdint>
#include <vector>

#include "simulator/machine/machine.h"

namespace gpusim {

// The unit in which a device's memory is taken and mapped.
inline constexpr uint64_t kGranularity = uint64_t{2} << 20;

constexpr uint64_t RoundUp(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

// Refuses a size that no machine holds, so that later arithmetic on it cannot overflow.
void RequirePlausibleSize(uint64_t size);

// A part of one device's capacity, given back on destruction.
class Lease {
 public:
  Lease(Machine& machine, int card, Purpose purpose)
      : machine_(&machine), card_(card), purpose_(purpose) {}
  Lease(Lease&& other) noexcept;
  Lease& operator=(Lease&&) = delete;
  ~Lease() { TryResize(0); }

  uint64_t bytes() const { return bytes_; }
  bool TryResize(uint64_t bytes);
  void Resize(uint64_t bytes);  // Refuses with OUT_OF_MEMORY.
  // Hands `charged` of its bytes over to a new share of `size`.
  Share MakeShare(uint64_t size, uint64_t charged);

 private:
  Machine* machine_;
  int card_;
  Purpose purpose_;
  uint64_t bytes_ = 0;
};

class Devices {
 public:
  // Applies CUDA_VISIBLE_DEVICES.
  explicit Devices(Machine& machine);

  Machine& machine() const { return machine_; }
  int count() const { return static_cast<int>(cards_.size()); }

  // These refuse an unknown ordinal with INVALID_DEVICE.
  int Checked(int device) const;
  int Card(int device) const { return cards_[Checked(device)]; }  // Its number on the machine.
  Lease Take(int device, uint64_t bytes, Purpose purpose = Purpose::kMemory) const;
  // Refuses a card that CUDA_VISIBLE_DEVICES hides.
  int OrdinalOf(int card) const;

 private:
  Machine& machine_;
  std::vector<int> cards_;
};

}  // namespace gpusim
