#pragma once

#include "absl/status/status.h"

namespace gpumem::hooks {

// Fails, naming it, if another preloaded library rules the arena out. One that wraps a hooked
// function may be enforcing a quota, which the arena's pages would escape. One that keeps the hooks
// from the program hides its graph captures, which the arena would spoil.
absl::Status CheckInterposers();

}  // namespace gpumem::hooks
