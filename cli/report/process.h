// What is kept of one process's report. Its size does not depend on the number of steps. Texts are
// any bytes.

#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/units.h"
#include "cli/report/series.h"
#include "diagnosis/findings.h"

namespace gpumem::cli::report {

// Shared by all the ranks that have the same stack. Never null.
using Site = std::shared_ptr<const CallSite>;

// A site's file and line, by which findings are merged.
using LineKey = std::pair<std::string, int>;
inline LineKey LineOf(const Site& site) {
  return site->line ? LineKey(site->line->file, site->line->line) : LineKey();
}

// A Share, with its site shared.
struct Part {
  Site site;
  Bytes bytes;
  std::vector<Share::Caller> callers;
};

// The latest verdict on a line. Once growing, it stays so until it is cleared.
struct LeakEvent {
  Site site;
  LeakState state = LeakState::kSuspect;
  int64_t first_step = 0;  // When it became suspect.
  int64_t step = 0;
  Bytes rate;
  bool per_batch = false;  // The unit of the rate, and of the next.
  std::optional<int64_t> until_full;
  std::string holder;
};

struct ForecastEvent {
  int64_t step = 0;
  Bytes needed;
  Bytes usable;
  std::vector<Part> kept;
};

struct FailureEvent {
  // A row of the card's breakdown.
  struct Row {
    std::string name;
    Bytes bytes;
    std::vector<std::pair<std::string, Bytes>> holders;  // Libraries or processes.
  };

  Site site;
  int64_t time = 0;
  int64_t step = 0;
  std::string cause;
  std::string verdict;
  Bytes requested;
  Bytes shortfall;
  Bytes total;
  std::vector<Row> breakdown;
  std::vector<Part> tensors;
};

// One process's use of one device. Without a summary, the peaks are lower bounds.
struct Usage {
  Series series;
  bool summarised = false;
  Bytes peak_live;
  Bytes peak_held;
  Bytes highest_step_peak;
  int64_t highest_step = 0;  // The first that reached it.
  Bytes total;               // Zero if it is not known.
  Bytes usable;              // Likewise.
  std::vector<Part> at_peak;
  std::map<LineKey, LeakEvent> leaks;
  std::optional<ForecastEvent> forecast;
  std::map<std::pair<std::string, LineKey>, FailureEvent> failures;  // The last of each cause.

  // Unknown if the peak came in a step that never ended.
  std::optional<int64_t> peak_step() const {
    const bool known = highest_step > 0 && highest_step_peak == peak_live;
    return known ? std::optional(highest_step) : std::nullopt;
  }
};

// Times are milliseconds since the Unix epoch.
struct Identity {
  std::string run_id;
  std::string host;
  int pid = 0;
  int rank = 0;
  int64_t start = 0;

  bool operator<(const Identity& other) const {
    return std::tie(start, rank, pid, host, run_id) <
           std::tie(other.start, other.rank, other.pid, other.host, other.run_id);
  }
};

struct Process {
  Identity id;
  int64_t end = 0;         // The time of its last event.
  bool has_start = false;  // Whether its first event was seen.
  bool from_trace = false;
  std::string mode;
  int64_t steps = 0;
  bool judged = false;
  int64_t suspect_lines = 0;
  std::map<int, Usage> devices;

  Bytes peak_live() const {
    Bytes highest;
    for (const auto& [device, usage] : devices) highest = std::max(highest, usage.peak_live);
    return highest;
  }

  bool finished() const {
    return !devices.empty() && std::ranges::all_of(devices, [](const auto& device) {
      return device.second.summarised;
    });
  }
};

// The answer of `gpumem simulate`.
struct FitEvent {
  int64_t time = 0;
  int pid = 0;  // Of its fullest process.
  std::optional<bool> fits;
  Bytes needed;
  std::string verdict;
};

}  // namespace gpumem::cli::report
