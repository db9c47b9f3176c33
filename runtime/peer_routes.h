// Copies between devices. The driver finds a route for any copy of its own blocks, but for mapped
// pages it may do so only in the calls that name both contexts.

#pragma once

#include <cuda.h>

#include <optional>

#include "base/units.h"
#include "runtime/runtime.h"

namespace gpumem {

struct PeerRoute {
  CUcontext to;
  CUcontext from;
};

// The contexts to name, or nothing if the plain call will do. `stream` is explicit: the per-thread
// default stream is never 0.
std::optional<PeerRoute> RouteCopy(Runtime& runtime, Address to, Address from, CUstream stream);

}  // namespace gpumem
