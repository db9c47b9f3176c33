// Memory that belongs to a context: cuMemAlloc's, and managed, pinned and registered memory.

#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>

#include "simulator/model/address_space.h"
#include "simulator/model/objects.h"

namespace gpusim {

class Allocations {
 public:
  Allocations(const Devices& devices, AddressSpace& space) : devices_(devices), space_(space) {}

  // A large allocation takes whole granules; a context's small ones are packed together.
  uint64_t Allocate(Context& context, uint64_t size);
  // `kind` is kManaged or kPinned. Neither takes any of the device's capacity.
  uint64_t AllocateOnHost(Context& context, RegionKind kind, uint64_t size);
  void Register(Context& context, void* bytes, uint64_t size);

  // Null unless one of these allocations starts at `base`.
  Context* Owner(uint64_t base) const;

  // Refuses anything but the start of one of Allocate's. A small one stays in its context's
  // account.
  Share MakeShareable(uint64_t base);

  // Waits, as programs expect of cudaFree, for the work of the owner and of its peers.
  void WaitAndFree(uint64_t base);
  // For a free that has been ordered in a stream.
  void Free(uint64_t base);
  void FreeAllOf(const Context& context);

 private:
  struct Account {
    Lease lease;
    uint64_t small_bytes = 0;
    uint64_t large_bytes = 0;
  };

  // Adds an allocation to its context's account, or with `sign` -1 takes it off.
  void Charge(const Context& context, uint64_t size, int sign);
  uint64_t Add(Context& context, Region region);

  const Devices& devices_;
  AddressSpace& space_;
  std::unordered_map<uint64_t, Context*> owners_;
  std::map<const Context*, Account> accounts_;
};

}  // namespace gpusim
