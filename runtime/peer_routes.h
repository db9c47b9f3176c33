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

// Where a copy is queued, and by which kind of call. The per-thread default stream is never 0.
struct CopyQueue {
  CUstream stream;
  bool is_async = true;
};

// The contexts to name, or nothing if the plain call will do.
std::optional<PeerRoute> RouteCopy(Runtime& runtime, Address to, Address from, CopyQueue queue);

}  // namespace gpumem
