#pragma once

#include <deque>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cli/report/fields.h"
#include "cli/report/process.h"

namespace gpumem::cli::report {

// A report of a later gpumem's, which this one would misread.
class NewerFormat : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Folds the events of docs/report.md, from any number of processes in any interleaving, into one
// record for each process. Unknown events and fields are skipped.
class EventReader {
 public:
  // Nothing changes unless `json` is one whole event. Throws NewerFormat.
  Parsed Read(std::string_view json);

  // In the order in which they first appeared. The reader goes on using their addresses.
  std::deque<Process>& processes() { return processes_; }
  const std::vector<FitEvent>& fits() const { return fits_; }

 private:
  void ReadEvent(const Fields& event);
  void ReadStart(const Fields& event);
  void ReadStep(const Fields& event);
  void ReadLeak(const Fields& event);
  void ReadForecast(const Fields& event);
  void ReadFailure(const Fields& event);
  void ReadSummary(const Fields& event);

  // These change the records, so they come after everything else that can throw.
  Process& ProcessOf(const Fields& event, bool is_start = false);
  std::pair<Process&, Usage&> UsageOf(const Fields& event);

  Site ReadSite(const Fields& fields);
  std::vector<Part> ReadParts(const Fields& event);

  std::deque<Process> processes_;
  std::vector<FitEvent> fits_;
  std::unordered_map<std::string, Process*> latest_;  // By run, host and id, which can be reused.
  std::unordered_map<std::string, Site> sites_;       // By their content.
  std::string key_;
};

}  // namespace gpumem::cli::report
