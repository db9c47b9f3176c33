#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "cli/report/event_reader.h"
#include "cli/report/files.h"

namespace gpumem::cli::report {

// Replays one of gpumem's own traces, and gives `reader` the report that its process would have
// written. Stops at once if `is_wanted` declines the process.
absl::Status ReadTraceInto(EventReader& reader, const File& file,
                           absl::FunctionRef<bool(const Identity&)> is_wanted);

}  // namespace gpumem::cli::report
