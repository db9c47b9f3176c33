// The `gpumem` command: its grammar and its help.

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <csignal>
#include <cstdio>

#include "base/text.h"
#include "cli/child_process.h"
#include "cli/doctor/doctor.h"
#include "cli/failure.h"
#include "cli/installation.h"
#include "cli/kernel.h"
#include "cli/replay.h"
#include "cli/report/command.h"
#include "cli/run.h"
#include "cli/simulate.h"
#include "policies/settings.h"

namespace gpumem::cli {
namespace {

constexpr const char* kExamples = R"(Each subcommand has a --help of its own. Examples:
  gpumem doctor
  gpumem run -- python train.py
  gpumem simulate --memory 24GiB -- python train.py
  gpumem report reports/ --html job.html
  gpumem replay snapshot.pickle
  gpumem kernel install
  LD_PRELOAD=$(gpumem path) python train.py)";

constexpr const char* kRunExamples = R"(The command follows --. Examples:
  gpumem run -- python train.py
  gpumem run --fail-on leak,oom --max-peak 20GiB -- python train.py
  gpumem run --mode observe --report report.jsonl -- torchrun --nproc-per-node 8 train.py)";

constexpr const char* kSimulateExamples =
    R"(The command follows --. Kernels are skipped, so computed values are meaningless.
--max-steps is 10 by default. An AMOUNT is a size such as 24GiB or 512M. Examples:
  gpumem simulate --memory 24GiB -- python train.py
  gpumem simulate --gpu A100-40GB --measure -- torchrun --nproc-per-node 8 train.py
  gpumem simulate --memory 80GiB --mode off --stats native.json -- python train.py
  gpumem simulate --memory 8GiB --gpus 2 --strict -- ./my_cuda_program)";

constexpr const char* kReplayExamples =
    R"(TRACE is a file from GPUMEM_TRACE, a PyTorch memory snapshot, or CSV with the columns
op,id,bytes,stream; any of them may be gzipped. No GPU is used, and nothing in a snapshot is run.
For gpumem's own traces, the job's log is written again, on standard error.
The status is 3 if the trace does not fit. Examples:
  gpumem run --trace run.trace -- python train.py
  gpumem replay run.trace --memory 24GiB
  gpumem replay snapshot.pickle --json)";

constexpr const char* kReportExamples =
    R"(PATH is a file from GPUMEM_REPORT or GPUMEM_TRACE, a folder of them, or - for standard input.
Of several runs, the last is shown and all are judged, unless --run chooses. Examples:
  gpumem run --report reports/ -- torchrun --nproc-per-node 8 train.py
  gpumem report reports/ --html job.html
  gpumem report reports/ --fail-on leak,oom --max-peak 90%)";

constexpr const char* kDoctorExamples =
    R"(The status is 1 if a check fails, and otherwise 4 if there is no GPU. Examples:
  gpumem doctor
  gpumem doctor --python .venv/bin/python --json)";

constexpr const char* kKernelExamples =
    R"(The kernel's Python needs ipykernel. Another kernel of the same name is left alone. Examples:
  gpumem kernel install
  gpumem kernel install --sys-prefix --name gpumem-shared --policy release-idle --limit 50%)";

void AddSettings(CLI::App& command, Job& job) {
  for (const SettingSpec& spec : SettingSpecs()) {
    const std::string flag(spec.flag);
    const std::string help = std::string(spec.help) + " [" + std::string(spec.variable) + "]";
    const std::function<void(const std::string&)> store = [&job, &spec](const std::string& value) {
      job.settings[spec.variable] = value;
    };
    // The parser calls a bare flag "true".
    const auto store_flag = [store](const std::string& value) {
      store(value == "true" ? "1" : value);
    };
    CLI::Option* option =
        spec.values == "1|0"
            ? command.add_flag(flag, help)->each(store_flag)
            : command.add_option_function(flag, store, help)->type_name(std::string(spec.values));
    option->group("Settings");
  }
}

void AddGate(CLI::App& command, GateFlags& flags) {
  constexpr const char* kGroup = "For CI (status 3 if met, 4 if too little was seen to tell)";
  command.add_option("--fail-on", flags.fail_on, "Fail on any of these findings")
      ->type_name("leak,oom,forecast")
      ->join(',')
      ->group(kGroup);
  command.add_option("--max-peak", flags.max_peak, "Fail if more than this is ever live on a GPU")
      ->type_name("AMOUNT")
      ->group(kGroup);
}

void AddSimulation(CLI::App& command, Simulation& simulation) {
  command.add_option("--memory", simulation.memory, "Memory of each GPU")->type_name("AMOUNT");
  command.add_option("--gpu", simulation.gpu, "Or a card, such as T4, RTX4090, A100-80GB or H100")
      ->type_name("NAME");
  command
      .add_option("--gpus", simulation.gpus,
                  "Number of GPUs (default: 1, or torchrun's --nproc-per-node)")
      ->type_name("N");
  command.add_flag("--measure", simulation.measure,
                   "Let the job exceed the card, to learn its full need");
  command
      .add_option("--allow-writes", simulation.allowed_writes,
                  "Really write here; other writes are discarded. May be repeated")
      ->type_name("PATH")
      ->allow_extra_args(false)
      ->take_all();
  command
      .add_option("--spin-timeout", simulation.spin_timeout,
                  "End a job that waits this long for a computed value (default: 30)")
      ->type_name("SECONDS");
  command
      .add_option("--context-overhead", simulation.context_overhead,
                  "What each context takes of its GPU (default: 512MiB, or an eighth if less)")
      ->type_name("AMOUNT");
  command.add_flag("--strict", simulation.strict,
                   "Hold stream work back, keep every byte, check every access");
  command
      .add_flag("--mapping-stalls", simulation.mapping_stalls,
                "Make cuMemSetAccess and cuMemUnmap wait for the GPU's pending work")
      ->needs("--strict");
  command.add_option("--stats", simulation.stats_path, "Write the simulator's counts, as JSON")
      ->type_name("FILE");
}

void AddReplay(CLI::App& command, ReplayRequest& request) {
  command.add_option("TRACE", request.path, "The trace")->type_name("")->required();
  command
      .add_option_function<std::string>(
          "--memory", [&request](const std::string& amount) { request.memory = amount; },
          "Say whether it fits in this much on each GPU")
      ->type_name("AMOUNT");
  command
      .add_option("--report", request.report, "Where the JSON Lines report goes [GPUMEM_REPORT]")
      ->type_name("PATH");
  command.add_flag("--json", request.json, "Print one JSON object");
}

void AddReport(CLI::App& command, ReportRequest& request) {
  command.add_option("PATH", request.paths, "Reports, traces and folders")
      ->type_name("")
      ->take_all()
      ->required();
  command.add_option("--html", request.html, "Also write one self-contained page")
      ->type_name("OUT");
  command.add_flag("--json", request.json, "Print one JSON object");
  command.add_option("--run", request.run, "Which of several runs")->type_name("N|last|all");
}

void AddPython(CLI::App& command, std::string& python) {
  command.add_option("--python", python, "The interpreter (default: python or python3, on PATH)")
      ->type_name("PYTHON");
}

void AddDoctor(CLI::App& command, DoctorRequest& request) {
  constexpr int kLongestTimeout = 3600;
  AddPython(command, request.python);
  command.add_option("--timeout", request.timeout_seconds, "For each check (default: 60)")
      ->type_name("SECONDS")
      ->check(CLI::Range(1, kLongestTimeout).description(""));
  command.add_flag("--json", request.json, "Print a JSON object for each check");
}

void AddKernelInstall(CLI::App& command, KernelRequest& request) {
  AddPython(command, request.python);
  command.add_option("--name", request.name, "Its name (default: gpumem)")->type_name("NAME");
  command.add_option("--display-name", request.display_name, "Its name in Jupyter's menus")
      ->type_name("TEXT");
  CLI::Option* user = command.add_flag("--user")->description("Install it for you alone (default)");
  CLI::Option* sys_prefix =
      command.add_flag("--sys-prefix", request.sys_prefix, "Install it in PYTHON's environment")
          ->excludes(user);
  command.add_option("--prefix", request.prefix, "Install it in FOLDER/share/jupyter")
      ->type_name("FOLDER")
      ->excludes(user, sys_prefix);
}

int PrintPath() {
  const absl::StatusOr<std::string> library = FindLibrary();
  if (!library.ok()) return Fail(library.status());
  if (!IsPreloadable(*library)) {
    Tell("warning: LD_PRELOAD cannot hold a path with a space, colon or $; use `gpumem run`");
  }
  std::puts(library->c_str());
  return 0;
}

int BadUsage(const std::string& problem) {
  Tell(Printable(problem) + "; see gpumem --help");
  return kBadUsage;
}

int Main(int argc, char** argv) {
  DenyWorldWrites();
  SurviveWriteSignal(SIGXFSZ);
  // Nothing after the first "--" is ours to interpret.
  char** const end = argv + argc;
  char** const separator = std::find(argv, end, std::string_view("--"));
  Job job = {.command = {std::min(separator + 1, end), end}};
  GateFlags gate_flags;
  Simulation simulation = {.typed = {argv, end}};
  ReplayRequest replay_request;
  ReportRequest report_request;
  DoctorRequest doctor_request;
  KernelRequest kernel_request;

  CLI::App app("A GPU memory allocator that finds leaks, for unmodified CUDA programs.", "gpumem");
  app.option_defaults()->take_last();
  app.allow_extras()->require_subcommand(0, 1)->footer(kExamples);
  app.set_version_flag("--version", "gpumem " GPUMEM_VERSION);
  CLI::App& run = *app.add_subcommand("run", "Run a command with the library preloaded");
  CLI::App& simulate =
      *app.add_subcommand("simulate", "A dry run on simulated GPUs: does the job fit?");
  CLI::App& report = *app.add_subcommand("report", "Summarise a job, in text or as a page");
  CLI::App& replay = *app.add_subcommand("replay", "Run an allocation trace through the arena");
  CLI::App& doctor = *app.add_subcommand("doctor", "Check this machine's GPUs and frameworks");
  CLI::App& kernel = *app.add_subcommand("kernel", "Use the library in Jupyter");
  CLI::App& install = *kernel.add_subcommand("install", "Add a kernel that runs under the library");
  CLI::App& path = *app.add_subcommand("path", "Print the library's path, for LD_PRELOAD");
  AddSettings(*run.footer(kRunExamples), job);
  AddSimulation(*simulate.footer(kSimulateExamples), simulation);
  AddSettings(simulate, job);
  AddGate(run, gate_flags);
  AddGate(simulate, gate_flags);
  AddReport(*report.footer(kReportExamples), report_request);
  AddGate(report, gate_flags);
  AddReplay(*replay.footer(kReplayExamples), replay_request);
  AddDoctor(*doctor.footer(kDoctorExamples), doctor_request);
  kernel.footer(kKernelExamples);
  AddKernelInstall(*install.footer(kKernelExamples), kernel_request);
  AddSettings(install, job);
  path.footer("Example:\n  LD_PRELOAD=$(gpumem path) python train.py");

  try {
    app.parse(static_cast<int>(separator - argv), argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return BadUsage(error.what());
  }

  const bool runs_command = run.parsed() || simulate.parsed();
  if (const std::vector<std::string> extras = app.remaining(true); !extras.empty()) {
    const bool looks_like_command = runs_command && !extras[0].starts_with('-');
    return BadUsage("unexpected '" + extras[0] + "'" +
                    (looks_like_command ? "; put -- before the command" : ""));
  }
  if (app.get_subcommands().empty()) {
    return BadUsage("choose one of run, simulate, report, replay, doctor, kernel and path");
  }
  if (!runs_command && !job.command.empty()) {
    return BadUsage(app.get_subcommands().front()->get_name() + " takes no command");
  }
  if (path.parsed()) return PrintPath();
  if (replay.parsed()) return RunReplay(replay_request);
  if (doctor.parsed()) return RunDoctor(doctor_request);
  if (install.parsed()) return Fail(InstallKernel(kernel_request, job));
  if (kernel.parsed()) return BadUsage("say `gpumem kernel install`");
  const absl::StatusOr<Gate> gate = Gate::Parse(gate_flags);
  if (!gate.ok()) return Fail(gate.status());
  if (report.parsed()) return RunReport(report_request, *gate);
  if (job.command.empty()) return BadUsage("give the command to run after --");
  job.gate = *gate;
  SurviveWriteSignal(SIGPIPE);  // The other subcommands end with their reader, as filters do.

  const absl::StatusOr<Outcome> outcome = run.parsed() ? Run(job) : Simulate(simulation, job);
  if (!outcome.ok()) return Fail(outcome.status());
  ExitLike(*outcome);
}

}  // namespace
}  // namespace gpumem::cli

int main(int argc, char** argv) {
  try {
    const int status = gpumem::cli::Main(argc, argv);
    if (status != 0 || (std::fflush(stdout) == 0 && std::ferror(stdout) == 0)) return status;
    gpumem::cli::Tell("cannot write to standard output");
    return gpumem::cli::kBadUsage;
  } catch (const std::exception& error) {
    gpumem::cli::Tell(error.what());
    return gpumem::cli::kBadUsage;
  }
}
