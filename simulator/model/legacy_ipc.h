// cuIpc*: handles by which other processes reach cuMemAlloc's memory, and events.

#pragma once

#include <cuda.h>

#include <cstdint>
#include <map>

#include "simulator/model/address_space.h"
#include "simulator/model/allocations.h"
#include "simulator/model/objects.h"

namespace gpusim {

class LegacyIpc {
 public:
  LegacyIpc(const Devices& devices, AddressSpace& space, Allocations& allocations)
      : devices_(devices), space_(space), allocations_(allocations) {}

  CUipcMemHandle Export(uint64_t base);
  uint64_t Open(Context& context, const CUipcMemHandle& handle);
  // The last close waits for the context's work, as a free does. PyTorch relies on that.
  void Close(uint64_t base);
  void CloseAllOf(const Context& context);

  // One process cannot run another's held-back work. So what an exported event records runs at
  // once, and an imported event is never pending.
  static CUipcEventHandle Export(Event& event);
  static Event Open(Context& context, const CUipcEventHandle& handle);

 private:
  struct Import {
    Context* context;
    uint64_t share;
    int opens = 1;
  };

  void Unmap(uint64_t base);

  const Devices& devices_;
  AddressSpace& space_;
  Allocations& allocations_;
  std::map<uint64_t, Import> imports_;  // By address.
};

}  // namespace gpusim
