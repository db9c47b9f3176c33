// All that a dry run has seen of a job.

#pragma once

#include <cstdint>
#include <istream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "cli/child_process.h"
#include "diagnosis/findings.h"
#include "simulator/machine/machine.h"

namespace gpumem::cli {

// What the library reported of one process.
struct ProcessEvidence {
  struct Peak {
    Bytes live;
    Bytes held;
    std::map<Phase, Bytes> phases;  // Has every phase that allocated, even if nothing was left.
    std::vector<Share> sites;
  };
  struct Failure {
    int64_t step = 0;
    int device = 0;
    std::string verdict;
    bool is_limit = false;
    Bytes shortfall;
  };

  bool Saw(Phase phase) const;
  bool Trains() const { return Saw(Phase::kBackward) || Saw(Phase::kOptimizer); }

  std::string run_id;
  std::string host;
  int pid = 0;
  int rank = 0;
  bool observed = false;  // The framework kept its own allocator.
  int64_t steps = 0;
  bool summarized = false;
  bool stopped = false;  // By --max-steps.
  int64_t failures = 0;
  std::optional<Failure> last_failure;
  Bytes forecast_shortfall;
  std::map<int, Peak> peaks;                             // By device.
  std::map<std::pair<int, std::string>, Bytes> growing;  // Each leak's rate, by device and line.
};

// What the preloaded script noted of one Python process.
struct PythonNotes {
  std::string error;  // The type of the exception that ended it.
  bool error_is_memory = false;
  std::optional<int> forked_status;  // A forked worker leaves no summary.
  int64_t steps = 0;                 // These two only with the library off.
  bool stopped = false;
};

struct Evidence {
  gpusim::MachineConfig config;
  gpusim::MachineStats machine;
  Outcome outcome;
  bool spun = false;  // It was ended for waiting on a computed value.
  std::vector<ProcessEvidence> processes;
  std::map<int, PythonNotes> notes;  // By process id.
};

// Each skips the lines that it does not understand.
std::vector<ProcessEvidence> ReadProcesses(std::istream& report);
std::map<int, PythonNotes> ReadNotes(std::istream& notes);

}  // namespace gpumem::cli
