#pragma once

#include <string>

#include "cli/report/roster.h"

namespace gpumem::cli::report {

// Each needs more of a job than the one before.
enum class Question { kPeakAndFailures, kForecast, kLeaks };

// Why the absence of a finding does not settle `question`, in printable words; or nothing.
std::string DoubtOf(const Roster& roster, Question question);

}  // namespace gpumem::cli::report
