#include "cli/dry_run/evidence.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/text.h"
#include "diagnosis/site_text.h"

namespace gpumem::cli {
namespace {

using Event = nlohmann::json;

Bytes BytesAt(const Event& event, const char* name) { return Bytes(event.at(name).get<int64_t>()); }

Phase PhaseNamed(std::string_view name) {
  for (const Phase phase :
       {Phase::kSetUp, Phase::kForward, Phase::kBackward, Phase::kOptimizer, Phase::kEvaluation}) {
    if (name == PhaseName(phase)) return phase;
  }
  return Phase::kUnknown;
}

void TakeSummary(const Event& event, ProcessEvidence& process) {
  ProcessEvidence::Peak peak = {BytesAt(event, "peak_live_bytes"),
                                BytesAt(event, "peak_held_bytes")};
  for (const auto& phase : event.at("phases").items()) {
    peak.phases[PhaseNamed(phase.key())] = Bytes(phase.value().get<int64_t>());
  }
  for (const Event& site : event.at("sites")) {
    if (site.at("file").is_null()) continue;
    const Frame line = {
        .file = site.at("file"), .function = site.at("function"), .line = site.at("line")};
    peak.sites.push_back({{.line = line,
                           .module = site.value("module", ""),
                           .phase = PhaseNamed(site.value("phase", ""))},
                          BytesAt(site, "bytes")});
  }
  process.peaks[event.at("device")] = std::move(peak);
  process.steps = event.at("steps");
  process.failures = event.at("failures");
  process.stopped = event.at("stopped");
  process.summarized = true;
}

void TakeEvent(const std::string& kind, const Event& event, ProcessEvidence& process) {
  if (kind == "start") {
    process.observed = event.at("mode") == "observe";
  } else if (kind == "step") {
    process.steps = event.at("step");
    Bytes& live = process.peaks[event.at("device")].live;
    live = std::max(live, BytesAt(event, "peak_live_bytes"));
  } else if (kind == "leak") {
    const std::pair<int, std::string> line(event.at("device"),
                                           event.at("file").dump() + event.at("line").dump());
    if (event.at("state") == "growing") process.growing[line] = BytesAt(event, "bytes_per_step");
    if (event.at("state") == "cleared") process.growing.erase(line);
  } else if (kind == "forecast") {
    process.forecast_shortfall = BytesAt(event, "needed_bytes") - BytesAt(event, "usable_bytes");
  } else if (kind == "oom") {
    ++process.failures;
    process.last_failure = {event.at("step"), event.at("device"),
                            Printable(event.at("verdict").get<std::string>()),
                            event.at("cause") == "limit", BytesAt(event, "shortfall_bytes")};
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
    try {
      const Event event = Event::parse(line);
      const std::string kind = event.at("event");
      const int pid = event.at("pid");
      if (kind == "start" || !latest.contains(pid)) {
        processes.push_back({event.at("run_id"), event.at("host"), pid, event.at("rank")});
        latest[pid] = processes.size() - 1;
      }
      TakeEvent(kind, event, processes[latest[pid]]);
    } catch (const Event::exception&) {
      continue;
    }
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
