// Tells apart the runs whose processes wrote to the same files or folder.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cli/report/process.h"

namespace gpumem::cli::report {

struct Run {
  std::vector<const Process*> processes;  // By rank.
  std::optional<FitEvent> fit;
  int64_t start = 0;
  int64_t end = 0;
};

// `processes` are in order of their start, and so are the runs. Two job ids are two runs. Otherwise
// a run is over when all its processes have ended and one of its ranks starts again.
std::vector<Run> SplitIntoRuns(std::span<const Process> processes, std::span<const FitEvent> fits);

// All of them as one.
Run Joined(std::span<const Run> runs);

}  // namespace gpumem::cli::report
