// Everything that the simulated driver knows about this process. Not thread-safe: the entry points
// hold one lock around it.

#pragma once

#include "simulator/model/address_space.h"
#include "simulator/model/allocations.h"
#include "simulator/model/captures.h"
#include "simulator/model/contexts.h"
#include "simulator/model/devices.h"
#include "simulator/model/graphs.h"
#include "simulator/model/handle_table.h"
#include "simulator/model/legacy_ipc.h"
#include "simulator/model/module.h"
#include "simulator/model/operators.h"
#include "simulator/model/pools.h"
#include "simulator/model/scheduler.h"
#include "simulator/model/transfers.h"
#include "simulator/model/virtual_memory.h"

namespace gpusim {

struct Model {
  explicit Model(Machine& machine) : devices(machine), scheduler(machine.config().strict) {}

  Devices devices;
  Scheduler scheduler;
  AddressSpace space;
  Contexts contexts{devices};
  Graphs graphs;
  Captures captures{graphs};
  Allocations allocations{devices, space};
  LegacyIpc legacy_ipc{devices, space, allocations};
  Pools pools{devices, space, scheduler};
  VirtualMemory virtual_memory{devices, space};
  Transfers transfers{space, scheduler};
  Operators operators{transfers};
  HandleTable<CUgraphExec, Executable> executables{HandleKind::kGraphExec, "executable graph"};
  HandleTable<CUmodule, Module> modules{HandleKind::kModule, "module"};
  HandleTable<CUlibrary, Library> libraries{HandleKind::kLibrary, "library"};
};

}  // namespace gpusim
