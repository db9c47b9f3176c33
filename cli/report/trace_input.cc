#include "cli/report/trace_input.h"

#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "cli/failure.h"
#include "cli/replay_diagnosis.h"

namespace gpumem::cli::report {
namespace {

class Declined : public std::exception {};

// Learns whose trace it is, and leaves the rest to diagnosis.
class IdentifyingListener final : public trace::ReplayListener {
 public:
  IdentifyingListener(const Settings& settings, absl::FunctionRef<bool(const Identity&)> is_wanted)
      : diagnosis(settings, std::nullopt), is_wanted_(is_wanted) {}

  SiteTable& sites() override { return diagnosis.sites(); }
  void OnDoesNotFit(const FailedRequest& request) override { diagnosis.OnDoesNotFit(request); }
  void OnEvent(const trace::Event& event) override {
    if (event.kind == trace::Event::Kind::kProcess) {
      const Stamp& stamp = *event.process;
      identity = {std::string(stamp.run_id), std::string(stamp.host), stamp.pid, stamp.rank,
                  stamp.time.time_since_epoch() / std::chrono::milliseconds(1)};
      if (!is_wanted_(*identity)) throw Declined();
    } else if (event.kind == trace::Event::Kind::kHeld) {
      most_held[event.device] = std::max(most_held[event.device], event.size);
    }
    diagnosis.OnEvent(event);
  }

  ReplayDiagnosis diagnosis;
  std::optional<Identity> identity;
  std::map<int, Bytes> most_held;

 private:
  absl::FunctionRef<bool(const Identity&)> is_wanted_;
};

// Makes the record of a replay that of the recorded process. A trace has only its start's time.
void Restore(Process& process, IdentifyingListener& listener, const File& file, bool stops_early) {
  const int64_t written = file.status.st_mtim.tv_sec * 1000 + file.status.st_mtim.tv_nsec / 1000000;
  process.id = listener.identity.value_or(
      Identity{.pid = static_cast<int>(file.status.st_ino % INT32_MAX), .start = written});
  process.end = std::max(process.id.start, written);
  process.from_trace = true;
  for (auto& [device, usage] : process.devices) {
    usage.summarised = !stops_early;
    usage.peak_held = listener.most_held[device];
  }
}

}  // namespace

absl::Status ReadTraceInto(EventReader& reader, const File& file,
                           absl::FunctionRef<bool(const Identity&)> is_wanted) {
  const int scratch = memfd_create("report", MFD_CLOEXEC);
  if (scratch < 0) return SystemError("cannot replay", file.path);
  const absl::Cleanup closer = [&] { close(scratch); };
  Settings settings;
  settings.log_level = LogLevel::kQuiet;
  settings.report_path = absl::StrCat("/proc/self/fd/", scratch);

  const auto listener = std::make_unique<IdentifyingListener>(settings, is_wanted);
  absl::StatusOr<trace::Replay> replay;
  try {
    replay = trace::ReplayTrace(file.path, trace::kLargestDevice, listener.get());
  } catch (const Declined&) {
    return absl::OkStatus();
  }
  if (!replay.ok()) return replay.status();
  listener->diagnosis.Finish(*replay);

  const size_t known = reader.processes().size();
  std::ifstream report(settings.report_path);
  for (std::string line; std::getline(report, line);) reader.Read(line);
  if (reader.processes().size() == known) return SystemError("cannot replay", file.path);
  Restore(reader.processes().back(), *listener, file, replay->trace.stops_early);
  return absl::OkStatus();
}

}  // namespace gpumem::cli::report
