// The input is an environment, one variable a line.

#include "policies/settings.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/process_identity.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace gpumem::fuzz {
namespace {

constexpr Bytes kCard = GiB(80);

absl::StatusOr<Settings> ParseVariables(const std::vector<std::string>& variables) {
  std::vector<const char*> environment(variables.size() + 1);
  std::ranges::transform(variables, environment.begin(), &std::string::c_str);
  return ParseSettings(environment.data());
}

void CheckAmount(const Amount& amount) {
  const Bytes size = amount.Of(kCard);
  Require(size >= Bytes() && (!amount.is_share() || size <= kCard), "an amount is in range");
  if (amount.is_share() && size < MiB(1)) return;  // Of no use, and shown with an exponent.
  const std::string shown = amount.ToString();
  const absl::StatusOr<Amount> again = Amount::Parse(shown);
  Require(again.ok() && again->is_share() == amount.is_share(), "what is shown can be typed",
          shown);
  const Bytes error = std::max(size, again->Of(kCard)) - std::min(size, again->Of(kCard));
  Require(error <= size / 100 + Bytes(1), "an amount is shown to within 1%", shown);
}

void CheckPath(const std::string& pattern) {
  if (pattern.empty() || pattern.starts_with('~')) return;
  const ProcessIdentity process{.host = "%p", .pid = 42, .rank = 3, .job = "../%h"};
  const std::string path = ExpandOutputPath(pattern, process, ".log");
  Require(!path.empty() && !path.ends_with('/'), "a path names a file", path);
  const std::string escaped = absl::StrReplaceAll(path, {{"%", "%%"}});
  Require(ExpandOutputPath(escaped, process, ".log") == path, "any path can be spelt", path);
}

// All that the settings mean.
std::string Meaning(const Settings& settings) {
  std::string text =
      absl::StrCat(ModeName(settings.mode), settings.strict ? "!" : "",
                   DescribeMemorySettings(settings, kCard), static_cast<int>(settings.step.kind),
                   settings.step.function, settings.log_path, static_cast<int>(settings.log_level),
                   settings.report_path, settings.trace_path, settings.max_steps.value_or(0));
  for (const auto& [file, line] : settings.ignore) absl::StrAppend(&text, file, line.value_or(0));
  return text;
}

}  // namespace

void FuzzSettings(std::string_view input) {
  std::vector<std::string> variables = absl::StrSplit(input.substr(0, input.find('\0')), '\n');
  const absl::StatusOr<Settings> settings = ParseVariables(variables);
  if (!settings.ok()) {
    RequireOneLine(settings.status().message());
    Require(settings.status().message().starts_with("GPUMEM_"), "an error names its variable");
    return;
  }
  for (const std::string& warning : settings->warnings) RequireOneLine(warning);
  RequireOneLine(DescribeMemorySettings(*settings, kCard));
  for (const std::optional<Amount>& amount : {settings->limit, settings->headroom}) {
    if (!amount) continue;
    CheckAmount(*amount);
    Require(!amount->is_zero(), "a limit or a headroom is not zero");
  }
  const Bytes floor = settings->policy->Floor({.device_total = kCard});
  Require(floor >= Bytes(), "a floor is a size");
  Require(Policy::Parse(settings->policy->Name()).ok() ||
              (floor < MiB(1) && absl::StrContains(settings->policy->Name(), "%")),
          "a policy's name can be typed", settings->policy->Name());
  Require(settings->max_steps.value_or(1) > 0, "there is at least one step");
  for (const auto& [file, line] : settings->ignore) {
    Require(!file.empty() && line.value_or(1) > 0, "a pattern has a file, and lines start at 1");
  }
  for (const auto& path : {settings->log_path, settings->report_path, settings->trace_path}) {
    CheckPath(path);
  }

  for (std::string& variable : variables) variable += " \r";
  const absl::StatusOr<Settings> from_windows = ParseVariables(variables);
  Require(from_windows.ok() && Meaning(*from_windows) == Meaning(*settings),
          "trailing space changes nothing");
}

}  // namespace gpumem::fuzz
