#include "cli/report/findings.h"

#include <limits>
#include <map>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "cli/report/coverage.h"

namespace gpumem::cli::report {
namespace {

using Kind = Finding::Kind;

std::string Capitalised(std::string text) {
  if (!text.empty()) text.front() = absl::ascii_toupper(text.front());
  return text;
}

// Lower is worse, within one kind.
std::pair<int64_t, int64_t> Urgency(const Finding& finding) {
  if (finding.failure != nullptr) return {finding.failure->time, 0};
  if (finding.forecast != nullptr) {
    return {(finding.forecast->usable - finding.forecast->needed).count(), 0};
  }
  if (finding.leak == nullptr) return {};
  return {StepWhenFull(*finding.leak, *finding.gpu->process)
              .value_or(std::numeric_limits<int64_t>::max()),
          -finding.leak->rate.count()};
}

bool IsWorse(const Finding& a, const Finding& b) {
  return std::pair(a.kind, Urgency(a)) < std::pair(b.kind, Urgency(b));
}

Kind KindOf(LeakState state) {
  if (state == LeakState::kGrowing) return Kind::kLeak;
  return state == LeakState::kSuspect ? Kind::kSuspect : Kind::kCleared;
}

// Each GPU's findings, in groups that tell of the same thing.
std::vector<std::vector<Finding>> Grouped(const Roster& roster) {
  std::map<std::tuple<Kind, std::string, LineKey>, std::vector<Finding>> groups;
  for (const Gpu& gpu : roster.gpus()) {
    const int64_t steps = gpu.process->steps;
    for (const auto& [line, leak] : gpu.usage->leaks) {
      const Kind kind = KindOf(leak.state);
      // A rank that is a step behind still suspects the line that the others have judged.
      groups[{kind == Kind::kSuspect ? Kind::kLeak : kind, "", line}].push_back(
          {.kind = kind, .gpu = &gpu, .leak = &leak});
    }
    for (const auto& [key, failure] : gpu.usage->failures) {
      const Kind kind = steps > failure.step ? Kind::kHandledFailure : Kind::kFailure;
      groups[{kind, key.first, key.second}].push_back(
          {.kind = kind, .gpu = &gpu, .failure = &failure});
    }
    if (const std::optional<ForecastEvent>& forecast = gpu.usage->forecast) {
      const Kind kind = steps > forecast->step + 1 ? Kind::kOutlivedForecast : Kind::kForecast;
      groups[{kind, "", {}}].push_back({.kind = kind, .gpu = &gpu, .forecast = &*forecast});
    }
  }
  std::vector<std::vector<Finding>> result;
  result.reserve(groups.size());
  for (auto& [key, group] : groups) result.push_back(std::move(group));
  return result;
}

class Narrator {
 public:
  Narrator(const Roster& roster, const SourceView& source) : roster_(roster), source_(source) {}

  Finding Merge(std::span<const Finding> group) const {
    Finding finding = *std::ranges::min_element(group, IsWorse);
    for (const Finding& member : group) {
      if (finding.processes.empty() || finding.processes.back() != member.gpu->process) {
        finding.processes.push_back(member.gpu->process);
      }
    }
    if (finding.leak != nullptr) TellLeak(finding, group);
    if (finding.failure != nullptr) TellFailure(finding);
    if (finding.forecast != nullptr) TellForecast(finding);
    return finding;
  }

  Finding Unfinished(std::vector<const Process*> processes) const {
    const Process& first = **std::ranges::min_element(processes, {}, &Process::end);
    Finding finding{
        .kind = Kind::kUnfinished,
        .headline = absl::StrCat(
            roster_.processes().size() == 1 ? "The job" : Capitalised(roster_.Name(processes)),
            " left no summary: killed, or still running"),
        .details = {absl::StrCat(
            processes.size() == 1 ? "It" : "The first to fall silent, " + roster_.Name(first) + ",",
            " ended ", Count(first.steps, "step"), ". The peaks are those reported until then.")}};
    finding.processes = std::move(processes);
    return finding;
  }

 private:
  // " on ranks 0-3", or the GPU where that says more.
  std::string Where(const Finding& finding) const {
    return " on " + (finding.processes.size() == 1 ? roster_.Name(*finding.gpu)
                                                   : roster_.Name(finding.processes));
  }

  std::string At(const Site& site) const {
    return site->line ? FileAndLine(*site->line, source_) : "an unknown line";
  }

  void TellLeak(Finding& finding, std::span<const Finding> group) const {
    const LeakEvent& leak = *finding.leak;
    if (finding.kind == Kind::kCleared) {
      finding.headline = absl::StrCat("No longer growing: ", At(leak.site), Where(finding));
      finding.details.push_back(absl::StrCat("Suspect from step ", leak.first_step,
                                             ", cleared in step ", leak.step, "."));
      return;
    }
    const std::string_view unit = leak.per_batch ? " per batch" : " per step";
    finding.headline = absl::StrCat(finding.kind == Kind::kLeak ? "Leak" : "Possible leak", " at ",
                                    At(leak.site), Where(finding), ": +", Format(leak.rate), unit);
    if (const auto full = StepWhenFull(leak, *finding.gpu->process)) {
      absl::StrAppend(&finding.headline, ", full at about step ", *full);
    } else if (leak.per_batch && leak.until_full) {
      absl::StrAppend(&finding.headline, ", full after about ", *leak.until_full, " more");
    }

    Bytes slowest = leak.rate;
    Bytes fastest = leak.rate;
    std::string_view holder = leak.holder;
    for (const Finding& member : group) {
      slowest = std::min(slowest, member.leak->rate);
      fastest = std::max(fastest, member.leak->rate);
      if (holder.empty()) holder = member.leak->holder;
    }
    if (!holder.empty()) finding.details.push_back(Capitalised(Printable(holder)) + ".");
    finding.details.push_back(finding.kind == Kind::kLeak
                                  ? absl::StrCat("Suspect from step ", leak.first_step,
                                                 ", confirmed in step ", leak.step, ".")
                                  : absl::StrCat("Suspect from step ", leak.first_step,
                                                 ". A bounded history would look the same."));
    if (Format(slowest) != Format(fastest)) {
      finding.details.push_back(absl::StrCat("The rates range from ", Format(slowest), " to ",
                                             Format(fastest), unit, "; the most urgent is on ",
                                             roster_.Name(*finding.gpu), "."));
    }
  }

  void TellFailure(Finding& finding) const {
    const FailureEvent& failure = *finding.failure;
    finding.headline =
        absl::StrCat("Out of memory", finding.kind == Kind::kHandledFailure ? ", handled," : "",
                     " in step ", failure.step, Where(finding), ": ", Printable(failure.verdict));
    finding.details.push_back(failure.requested == Bytes()
                                  ? "There was no room for a CUDA context."
                                  : absl::StrCat("A request for ", Format(failure.requested),
                                                 " was ", Format(failure.shortfall), " short."));
    if (finding.processes.size() > 1) {
      finding.details.push_back("The first to fail was " + roster_.Name(*finding.gpu) + ".");
    }
    if (finding.kind == Kind::kHandledFailure) {
      finding.details.push_back(
          absl::StrCat("The process went on to step ", finding.gpu->process->steps, "."));
    }
  }

  void TellForecast(Finding& finding) const {
    const ForecastEvent& forecast = *finding.forecast;
    finding.headline =
        absl::StrCat("Step ", forecast.step + 1, " was not expected to fit", Where(finding),
                     finding.kind == Kind::kOutlivedForecast ? ", yet the job went on" : "");
    finding.details.push_back(absl::StrCat("It needs at least ", Format(forecast.needed), ", and ",
                                           Format(forecast.usable), " is usable."));
    if (!forecast.kept.empty()) {
      finding.details.push_back(absl::StrCat("Step ", forecast.step, " left behind ",
                                             Format(forecast.kept.front().bytes), " from ",
                                             At(forecast.kept.front().site), "."));
    }
  }

  const Roster& roster_;
  const SourceView& source_;
};

Finding DryRun(const FitEvent& fit) {
  return {.kind = fit.fits == false ? Kind::kDoesNotFit : Kind::kDryRun,
          .headline =
              "Dry run on simulated GPUs: " +
              (fit.verdict.empty() ? "it needs " + Format(fit.needed) : Printable(fit.verdict))};
}

// For a job that ended with nothing to show.
Finding AllClear(const Roster& roster) {
  int64_t steps = 0;
  for (const Process* process : roster.processes()) steps = std::max(steps, process->steps);
  if (const std::string doubt = DoubtOf(roster, Question::kLeaks); !doubt.empty()) {
    return {Kind::kUnjudged,
            "No failure, but too little was seen to rule out a leak",
            {Capitalised(doubt) + "."}};
  }
  return {Kind::kHealthy, absl::StrCat("No leak and no failure in ", Count(steps, "step"))};
}

}  // namespace

Tone ToneOf(Finding::Kind kind) {
  if (kind <= Kind::kForecast) return Tone::kBad;
  if (kind < Kind::kHealthy) return Tone::kWarning;
  return kind == Kind::kHealthy ? Tone::kGood : Tone::kStrong;
}

std::vector<Finding> MergeFindings(const Roster& roster, const std::optional<FitEvent>& fit,
                                   const SourceView& source) {
  const Narrator narrator(roster, source);
  std::vector<Finding> findings;
  for (const std::vector<Finding>& group : Grouped(roster)) {
    findings.push_back(narrator.Merge(group));
  }
  std::vector<const Process*> unfinished;
  std::ranges::remove_copy_if(roster.processes(), std::back_inserter(unfinished),
                              &Process::finished);
  if (!unfinished.empty()) findings.push_back(narrator.Unfinished(std::move(unfinished)));
  if (fit) findings.push_back(DryRun(*fit));
  if (std::ranges::all_of(findings, [](const Finding& it) { return it.kind > Kind::kHealthy; })) {
    findings.push_back(AllClear(roster));
  }
  std::ranges::stable_sort(findings, IsWorse);
  return findings;
}

std::optional<int64_t> StepWhenFull(const LeakEvent& leak, const Process& process) {
  if (!leak.until_full || leak.per_batch) return std::nullopt;
  const int64_t step = leak.step + *leak.until_full;
  return step >= process.steps ? std::optional(step) : std::nullopt;
}

std::string DescribeRow(std::string_view name) {
  if (name == "frees_in_flight") return "freed, but waiting for another stream";
  if (name == "lent") return "freed, but still open in other processes";
  if (name == "rounding") return "lost to rounding";
  if (name == "context") return "the CUDA context";
  return Printable(absl::StrReplaceAll(name, {{"_", " "}}));
}

}  // namespace gpumem::cli::report
