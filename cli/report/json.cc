#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "cli/report/overview.h"

namespace gpumem::cli::report {
namespace {

using Json = nlohmann::ordered_json;

// Beyond these, a GPU gets its peaks but no history and no sites.
constexpr size_t kFullestInDetail = 16;
constexpr size_t kMostInDetail = 64;

std::string NameOfKind(Finding::Kind kind) {
  constexpr std::array kNames = {"oom",      "does_not_fit", "leak",        "forecast",
                                 "suspect",  "unfinished",   "oom_handled", "forecast_outlived",
                                 "unjudged", "healthy",      "dry_run",     "cleared"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string NameOfTone(Tone tone) {
  return std::array{"good", "warning", "bad", "neutral"}.at(static_cast<size_t>(tone));
}

Json SizeIfKnown(Bytes size) { return size > Bytes() ? Json(size.count()) : Json(); }
Json NumberIfKnown(std::optional<int64_t> number) { return number ? Json(*number) : Json(); }

std::set<const Gpu*> ChooseDetailed(const Digest& digest) {
  std::vector<const Gpu*> gpus;
  for (const Gpu& gpu : digest.roster.gpus()) gpus.push_back(&gpu);
  std::ranges::stable_sort(gpus, std::greater(),
                           [](const Gpu* gpu) { return gpu->usage->peak_live; });
  gpus.resize(std::min(gpus.size(), kFullestInDetail));
  std::set<const Gpu*> chosen(gpus.begin(), gpus.end());
  chosen.insert(digest.fullest);
  if (digest.imbalance) chosen.insert({digest.imbalance->median, digest.imbalance->emptiest});
  for (const Finding& finding : digest.findings) {
    if (chosen.size() < kMostInDetail) chosen.insert(finding.gpu);
  }
  return chosen;
}

Json HistoryJson(const Series& series) {
  std::array<std::vector<int64_t>, 4> columns;
  for (const Series::Point& point : series.points()) {
    if (point.step == 0) continue;
    columns[0].push_back(point.step);
    columns[1].push_back(point.live.count());
    columns[2].push_back(point.peak_live.count());
    columns[3].push_back(point.held.count());
  }
  return {{"steps_per_point", series.width()},
          {"step", columns[0]},
          {"live_bytes", columns[1]},
          {"peak_live_bytes", columns[2]},
          {"held_bytes", columns[3]}};
}

// The lowest and the highest of the GPUs' peaks, step by step.
Json SpreadJson(std::span<const Gpu* const> gpus) {
  int64_t width = 1;
  for (const Gpu* gpu : gpus) width = std::max(width, gpu->usage->series.width());
  std::array<std::vector<int64_t>, 3> columns;
  auto& [steps, lowest, highest] = columns;
  for (std::vector<int64_t>& column : columns) column.resize(Series::kMostPoints);
  for (const Gpu* gpu : gpus) {
    Series series = gpu->usage->series;
    series.WidenTo(width);
    for (size_t i = 0; i < series.points().size(); ++i) {
      const Series::Point& point = series.points()[i];
      if (point.step == 0) continue;
      const int64_t peak = point.peak_live.count();
      lowest[i] = steps[i] == 0 ? peak : std::min(lowest[i], peak);
      highest[i] = std::max(highest[i], peak);
      steps[i] = std::max(steps[i], point.step);
    }
  }
  Json spread = {
      {"step", Json::array()}, {"lowest_bytes", Json::array()}, {"highest_bytes", Json::array()}};
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i] == 0) continue;
    spread["step"].push_back(steps[i]);
    spread["lowest_bytes"].push_back(lowest[i]);
    spread["highest_bytes"].push_back(highest[i]);
  }
  return spread;
}

class JsonWriter {
 public:
  explicit JsonWriter(const Overview& overview)
      : overview_(overview), digest_(overview.digest), source_(overview.source) {}

  Json All() const {
    Json all = {{"format", 1},
                {"version", GPUMEM_VERSION},
                {"verdict", digest_.verdict().headline},
                {"description", digest_.description},
                {"processes", digest_.roster.processes().size()},
                {"hosts", digest_.roster.host_count()},
                {"steps", digest_.steps},
                {"fullest", IndexOf(digest_.fullest)},
                {"imbalance", ImbalanceJson()},
                {"findings", Json::array()},
                {"gpus", Json::array()},
                {"runs", Json::array()},
                {"notes", overview_.notes}};
    for (const Finding& finding : digest_.findings) all["findings"].push_back(FindingJson(finding));
    const std::set<const Gpu*> detailed = ChooseDetailed(digest_);
    for (const Gpu& gpu : digest_.roster.gpus()) {
      all["gpus"].push_back(GpuJson(gpu, detailed.contains(&gpu)));
    }
    for (const Overview::RunLine& run : overview_.runs) {
      all["runs"].push_back(
          {{"description", run.description}, {"verdict", run.verdict}, {"shown", run.shown}});
    }
    if (overview_.decision) {
      all["gate"] = {{"status", overview_.decision->status},
                     {"reason", overview_.decision->reason}};
    }
    return all;
  }

 private:
  Json IndexOf(const Gpu* gpu) const {
    return gpu == nullptr ? Json() : Json(gpu - digest_.roster.gpus().data());
  }

  Json ImbalanceJson() const {
    if (!digest_.imbalance) return {};
    const Imbalance& imbalance = *digest_.imbalance;
    return {{"text", imbalance.text},
            {"gpu_count", imbalance.gpus.size()},
            {"median", IndexOf(imbalance.median)},
            {"emptiest", IndexOf(imbalance.emptiest)},
            {"spread", SpreadJson(imbalance.gpus)}};
  }

  Json GpuJson(const Gpu& gpu, bool detailed) const {
    const Process& process = *gpu.process;
    const Usage& usage = *gpu.usage;
    Json json = {{"name", digest_.roster.Name(gpu)},
                 {"run_id", process.id.run_id},
                 {"host", process.id.host},
                 {"pid", process.id.pid},
                 {"rank", process.id.rank},
                 {"device", gpu.device},
                 {"steps", process.steps},
                 {"finished", usage.summarised},
                 {"from_trace", process.from_trace},
                 {"peak_live_bytes", usage.peak_live.count()},
                 {"peak_held_bytes", usage.peak_held.count()},
                 {"peak_step", NumberIfKnown(usage.peak_step())},
                 {"total_bytes", SizeIfKnown(usage.total)},
                 {"usable_bytes", SizeIfKnown(usage.usable)}};
    if (detailed) {
      json["sites"] = PartsJson(usage.at_peak);
      json["history"] = HistoryJson(usage.series);
    }
    return json;
  }

  Json FindingJson(const Finding& finding) const {
    std::set<int> ranks;
    for (const Process* process : finding.processes) ranks.insert(process->id.rank);
    Json json = {{"kind", NameOfKind(finding.kind)},
                 {"tone", NameOfTone(ToneOf(finding.kind))},
                 {"headline", finding.headline},
                 {"details", finding.details},
                 {"ranks", std::vector<int>(ranks.begin(), ranks.end())},
                 {"gpu", IndexOf(finding.gpu)}};
    if (const LeakEvent* leak = finding.leak) {
      json.update({{"site", SiteJson(*leak->site)},
                   {"first_step", leak->first_step},
                   {"step", leak->step},
                   {"bytes_per_step", leak->rate.count()},
                   {"unit", leak->per_batch ? "batch" : "step"},
                   {"full_at_step", NumberIfKnown(StepWhenFull(*leak, *finding.gpu->process))}});
    }
    if (const ForecastEvent* forecast = finding.forecast) {
      json.update({{"step", forecast->step},
                   {"needed_bytes", forecast->needed.count()},
                   {"usable_bytes", forecast->usable.count()},
                   {"sites", PartsJson(forecast->kept)}});
    }
    if (const FailureEvent* failure = finding.failure) {
      json.update({{"site", SiteJson(*failure->site)},
                   {"step", failure->step},
                   {"cause", failure->cause},
                   {"requested_bytes", failure->requested.count()},
                   {"shortfall_bytes", failure->shortfall.count()},
                   {"total_bytes", failure->total.count()},
                   {"breakdown", BreakdownJson(*failure)},
                   {"sites", PartsJson(failure->tensors)}});
    }
    return json;
  }

  static Json BreakdownJson(const FailureEvent& failure) {
    Json rows = Json::array();
    for (const FailureEvent::Row& row : failure.breakdown) {
      Json holders = Json::array();
      for (const auto& [name, bytes] : row.holders) {
        holders.push_back({{"label", Printable(name)}, {"bytes", bytes.count()}});
      }
      rows.push_back({{"name", row.name},
                      {"label", DescribeRow(row.name)},
                      {"bytes", row.bytes.count()},
                      {"holders", holders}});
    }
    return rows;
  }

  Json PartsJson(std::span<const Part> parts) const {
    Json list = Json::array();
    for (const Part& part : parts) {
      Json json = SiteJson(*part.site);
      json["bytes"] = part.bytes.count();
      json["callers"] = Json::array();
      for (const Share::Caller& caller : part.callers) {
        json["callers"].push_back(
            {{"label", FileAndLine(caller.line, source_)}, {"bytes", caller.bytes.count()}});
      }
      list.push_back(std::move(json));
    }
    return list;
  }

  Json SiteJson(const CallSite& site) const {
    std::vector<std::string> stack;
    stack.reserve(site.stack.size());
    for (const Frame& frame : site.stack) {
      stack.push_back(absl::StrCat(FileAndLine(frame, source_), " in ", Printable(frame.function)));
    }
    const Frame line = site.line.value_or(Frame());
    return {{"file", site.line ? Json(line.file) : Json()},
            {"line", site.line ? Json(line.line) : Json()},
            {"label", site.line ? FileAndLine(line, source_) : "no line is known"},
            {"function", Printable(line.function)},
            {"code", site.line ? SourceText(line, source_) : ""},
            {"phase", std::string(PhaseName(site.phase))},
            {"module", Printable(site.module)},
            {"details", Details(site, source_)},
            {"stack", stack}};
  }

  const Overview& overview_;
  const Digest& digest_;
  const SourceView& source_;
};

}  // namespace

std::string OverviewJson(const Overview& overview) {
  return JsonWriter(overview).All().dump(-1, ' ', /*ensure_ascii=*/true,
                                         Json::error_handler_t::replace);
}

}  // namespace gpumem::cli::report
