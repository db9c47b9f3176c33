// When a job's loop comes round, for the policy and plans. A JAX loop has no optimizer
// call, and diagnosis believes in its steps only after several. These need an earlier sign, and
// can afford a wrong one.

#pragma once

#include <cstdint>
#include <vector>

#include "base/step_pacer.h"
#include "base/units.h"

namespace gpumem {

// Not thread-safe.
class Rhythm {
 public:
  using Function = const void*;

  // Bracket the launch of a compiled function. The loop comes round when its weightiest function
  // recurs, with about as much memory live as last time. `allocated` is what the launch took.
  // Short turns count only at the end of each of StepPacer's runs.
  [[nodiscard]] bool TurnsAtLaunch(Function function, Bytes live);
  void NoteLaunched(Function function, Bytes live_before, Bytes allocated);

  // For a step that diagnosis has found. Those take over once the launches disagree with them.
  [[nodiscard]] bool TurnsAtStep();

 private:
  struct Launch {
    Function function;
    Bytes live_before;
    Bytes allocated;
  };

  // The launches that no later one has outweighed, so the weightiest is first.
  std::vector<Launch> unbeaten_;
  StepPacer pacer_;
  int64_t turns_ = 0;
  int64_t steps_ = 0;
  bool follows_steps_ = false;
};

}  // namespace gpumem
