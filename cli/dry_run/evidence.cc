#include "cli/dry_run/evidence.h"

#include <algorithm>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "cli/report/fields.h"

namespace gpumem::cli {
namespace {

using report::Fields;

void TakeSummary(const Fields& event, ProcessEvidence& process) {
  ProcessEvidence::Peak peak = {event.Size("peak_live_bytes"), event.Size("peak_held_bytes")};
  const Fields phases = event.Object("phases");
  for (const std::string_view name : phases.Names()) {
    peak.phases[report::ReadPhase(name)] = phases.Size(name);
  }
  for (const Fields& site : event.List("sites")) {
    if (!site.Has("file")) continue;
    peak.sites.push_back({{.line = report::ReadFrame(site),
                           .module = std::string(site.TextOrEmpty("module")),
                           .phase = report::ReadPhase(site.TextOrEmpty("phase"))},
                          site.Size("bytes")});
  }
  process.peaks[event.Integer("device")] = std::move(peak);
  process.steps = event.Count("steps");
  process.failures = event.Count("failures");
  process.stopped = event.Flag("stopped");
  process.summarized = true;
}

void TakeLeak(const Fields& event, ProcessEvidence& process) {
  const Frame frame = event.Has("file") ? report::ReadFrame(event) : Frame();
  const std::pair line(event.Integer("device"), absl::StrCat(frame.file, ":", frame.line));
  if (event.Text("state") == "growing") process.growing[line] = event.Size("bytes_per_step");
  if (event.Text("state") == "cleared") process.growing.erase(line);
}

void TakeEvent(std::string_view kind, const Fields& event, ProcessEvidence& process) {
  if (kind == "start") {
    process.observed = event.Text("mode") == "observe";
  } else if (kind == "step") {
    process.steps = event.Count("step");
    Bytes& live = process.peaks[event.Integer("device")].live;
    live = std::max(live, event.Size("peak_live_bytes"));
  } else if (kind == "leak") {
    TakeLeak(event, process);
  } else if (kind == "forecast") {
    process.forecast_shortfall = event.Size("needed_bytes") - event.Size("usable_bytes");
  } else if (kind == "oom") {
    ++process.failures;
    process.last_failure = {event.Count("step"), event.Integer("device"),
                            Printable(event.Text("verdict")), event.Text("cause") == "limit",
                            event.Size("shortfall_bytes")};
  } else if (kind == "summary") {
    TakeSummary(event, process);
  }
}

}  // namespace

bool ProcessEvidence::Saw(Phase phase) const {
  return std::ranges::any_of(peaks,
                             [&](const auto& peak) { return peak.second.phases.contains(phase); });
}

std::vector<ProcessEvidence> ReadProcesses(std::istream& report) {
  std::vector<ProcessEvidence> processes;
  std::map<int, size_t> latest;  // By id, which can be reused.
  for (std::string line; std::getline(report, line);) {
    report::ParseEvent(line, [&](const Fields& event) {
      const std::string_view kind = event.Text("event");
      const int pid = event.Integer("pid");
      if (kind == "start" || !latest.contains(pid)) {
        processes.push_back({std::string(event.Text("run_id")), std::string(event.Text("host")),
                             pid, event.Integer("rank")});
        latest[pid] = processes.size() - 1;
      }
      TakeEvent(kind, event, processes[latest[pid]]);
    });
  }
  return processes;
}

std::map<int, PythonNotes> ReadNotes(std::istream& notes) {
  std::map<int, PythonNotes> processes;
  for (std::string line; std::getline(notes, line);) {
    std::istringstream words(line);
    int pid = 0;
    std::string kind;
    if (!(words >> pid >> kind)) continue;
    PythonNotes& process = processes[pid];
    if (kind == "error" || kind == "out-of-memory") {
      words >> process.error;
      process.error = Printable(process.error);
      process.error_is_memory = kind != "error";
    }
    if (kind == "exit") words >> process.forked_status.emplace();
    if (kind == "step") words >> process.steps;
    process.stopped |= kind == "stopped";
  }
  return processes;
}

}  // namespace gpumem::cli
