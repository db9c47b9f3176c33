#include "cli/simulate.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/failure.h"
#include "cli/installation.h"
#include "policies/amount.h"
#include "simulator/machine/machine.h"
#include "simulator/machine/stats_json.h"

namespace gpumem::cli {
namespace {

constexpr Bytes kSmallestCard = MiB(2);
constexpr Bytes kLargestCard = GiB(16 << 10);
constexpr Bytes kUsualContextOverhead = MiB(512);
constexpr const char* kDefaultMaxSteps = "10";

struct FileCloser {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, FileCloser>;

absl::Status BadFlag(std::string_view flag, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(flag, ": ", problem));
}

absl::StatusOr<Bytes> ParseCardSize(const std::string& text) {
  const absl::StatusOr<Amount> amount = Amount::Parse(text);
  if (!amount.ok()) return BadFlag("--memory", amount.status().message());
  const Bytes size = amount->Of(Bytes());
  if (amount->is_share() || size < kSmallestCard || size > kLargestCard) {
    return BadFlag("--memory", absl::StrCat("'", Printable(text), "' is not a size from ",
                                            Format(kSmallestCard), " to ", Format(kLargestCard)));
  }
  return size;
}

absl::StatusOr<Bytes> ParseContextOverhead(const std::optional<std::string>& text, Bytes card) {
  if (!text) return std::min(kUsualContextOverhead, RoundDown(card / 8, kSmallestCard));
  const absl::StatusOr<Amount> amount = Amount::Parse(*text);
  if (!amount.ok()) return BadFlag("--context-overhead", amount.status().message());
  if (amount->Of(card) >= card) {
    return BadFlag("--context-overhead",
                   absl::StrCat("'", Printable(*text), "' leaves nothing of ", Format(card)));
  }
  return amount->Of(card);
}

absl::StatusOr<gpusim::MachineConfig> Configure(const Simulation& simulation) {
  int gpus = 0;
  if (!absl::SimpleAtoi(simulation.gpus, &gpus) || gpus < 1 || gpus > gpusim::kMaxDevices) {
    return BadFlag("--gpus", absl::StrCat("'", Printable(simulation.gpus),
                                          "' is not a number from 1 to ", gpusim::kMaxDevices));
  }
  const absl::StatusOr<Bytes> card = ParseCardSize(simulation.memory);
  if (!card.ok()) return card.status();
  const absl::StatusOr<Bytes> overhead = ParseContextOverhead(simulation.context_overhead, *card);
  if (!overhead.ok()) return overhead.status();
  return gpusim::MachineConfig{gpus, card->size(), overhead->size(), simulation.strict,
                               simulation.mapping_stalls};
}

void PrintBanner(const gpusim::MachineConfig& config) {
  Tell(absl::StrCat(config.device_count, " simulated GPU", config.device_count == 1 ? "" : "s",
                    " of ", Format(Bytes::FromSize(config.device_bytes)),
                    ". Kernels are skipped, so computed values, and files written from them, are "
                    "meaningless."));
}

void DefaultMaxSteps() {
  constexpr const char* kVariable = "GPUMEM_MAX_STEPS";
  const char* given = std::getenv(kVariable);
  if (given == nullptr || StripValue(given).empty()) setenv(kVariable, kDefaultMaxSteps, 1);
}

// XLA's autotuner compiles dozens of variants of each matrix product, to time kernels that here
// take no time.
void DefaultToNoAutotuning() {
  const char* given = std::getenv("XLA_FLAGS");
  const std::string_view flags = absl::StripLeadingAsciiWhitespace(given == nullptr ? "" : given);
  if (!flags.empty() && !flags.starts_with('-')) return;  // It names a file of flags.
  // Of two values for a flag, XLA takes the later.
  setenv("XLA_FLAGS", absl::StrCat("--xla_gpu_autotune_level=0 ", flags).c_str(), /*replace=*/1);
}

// The command's own failure says more than a status of ours would, so it stands.
Outcome Judge(Outcome outcome, uint64_t violations) {
  if (violations == 0) return outcome;
  Tell(absl::StrCat("the simulator found ", violations, " violation", violations == 1 ? "" : "s"));
  return outcome.succeeded() ? Outcome{.status = kViolationsFound} : outcome;
}

}  // namespace

absl::StatusOr<Outcome> Simulate(const Simulation& simulation, const Job& job) {
  const absl::StatusOr<gpusim::MachineConfig> config = Configure(simulation);
  if (!config.ok()) return config.status();
  const absl::StatusOr<std::vector<std::string>> stand_ins = FindStandIns();
  if (!stand_ins.ok()) return stand_ins.status();
  absl::StatusOr<ScratchFolder> scratch = ScratchFolder::Create();
  if (!scratch.ok()) return scratch.status();
  if (absl::Status status = PrepareEnvironment(job, *stand_ins, *scratch); !status.ok()) {
    return status;
  }
  DefaultMaxSteps();
  DefaultToNoAutotuning();
  // Triton links its launchers against the driver, and would look for it with ldconfig.
  const std::string& driver = stand_ins->front();
  setenv("TRITON_LIBCUDA_PATH", driver.substr(0, driver.rfind('/')).c_str(), /*replace=*/1);

  const std::string machine_path = scratch->Entry("machine");
  const auto machine = gpusim::Machine::Create(machine_path, *config);
  if (!machine) return SystemError("cannot create", machine_path);
  setenv(gpusim::kMachineVariable, machine_path.c_str(), /*replace=*/1);

  // Opened now, so that a bad path is found before the job runs and not after.
  File stats_file;
  if (simulation.stats_path) {
    stats_file.reset(std::fopen(simulation.stats_path->c_str(), "we"));
    if (!stats_file) return SystemError("--stats: cannot write", *simulation.stats_path);
  }

  const absl::StatusOr<std::string> verdicts = CollectVerdicts(*scratch);
  if (!verdicts.ok()) return verdicts.status();
  PrintBanner(*config);
  const absl::StatusOr<Outcome> outcome = RunPrepared(job, *scratch);
  if (!outcome.ok()) return outcome.status();

  const gpusim::MachineStats stats = machine->Stats();
  if (stats_file && (std::fputs(gpusim::StatsJson(stats).c_str(), stats_file.get()) < 0 ||
                     std::fflush(stats_file.get()) != 0)) {
    return SystemError("--stats: cannot write", *simulation.stats_path);
  }
  return Judge(ApplyGate(job.gate, *verdicts, *outcome), stats.violations);
}

}  // namespace gpumem::cli
