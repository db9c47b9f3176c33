// Whether a job fits its card.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/units.h"
#include "cli/dry_run/evidence.h"

namespace gpumem::cli {

enum class Ending { kEnd, kMaxSteps, kOutOfMemory, kError, kSpin };

struct Fit {
  std::optional<bool> fits;  // Empty if too little was seen to tell.
  std::string verdict;       // Printable.
  Ending ending = Ending::kEnd;
  int64_t steps = 0;

  // Of the fullest device, for all processes and with their contexts.
  int device = 0;
  Bytes needed;
  bool at_least = false;  // The job may have needed more, had it gone on.

  // The process that holds most of that device, and its peak there; or null. They point into the
  // evidence.
  const ProcessEvidence* process = nullptr;
  const ProcessEvidence::Peak* peak = nullptr;

  std::optional<int64_t> steps_until_full;  // If it leaks.
};

// Says that a job fits only if it used a GPU, got past its first update, and did not fail.
Fit JudgeFit(const Evidence& evidence);

}  // namespace gpumem::cli
