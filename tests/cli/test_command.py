"""The gpumem command."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import jobs
from support.jobs import GPUMEM, LIBRARY, MIB

RUN = [GPUMEM, "run"]
SIMULATE = [GPUMEM, "simulate", "--memory", "1GiB"]
UNUSED_WARNING = "no process used the library"

both_commands = pytest.mark.parametrize("command", [RUN, SIMULATE], ids=["run", "simulate"])


def variable(name, command, **options):
    return jobs.run([*command, "--", "printenv", name], **options).stdout.strip()


def start_waiting(command, script):
    """Starts a shell script, and returns once it has printed a line."""
    process = subprocess.Popen(
        [*command, "--", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    process.stdout.readline()
    return process


def test_the_help_of_every_subcommand_has_an_example_of_it():
    listed, _, examples = jobs.run([GPUMEM, "--help"]).stdout.partition("Examples:")
    names = [line.split()[0] for line in listed.split("Subcommands:")[1].split("\n  ")[1:]]
    assert len(names) >= 7
    for name in [*names, "kernel install"]:
        assert f"gpumem {name}" in examples
        own = jobs.run([GPUMEM, *name.split(), "--help"]).stdout
        assert f"gpumem {name}" in own.partition("Example")[2]


def test_the_version_is_the_projects():
    name, version = jobs.run([GPUMEM, "--version"]).stdout.split()
    assert name == "gpumem"
    assert f"gpumem VERSION {version} " in (jobs.ROOT / "CMakeLists.txt").read_text()


def test_path_finds_the_library_even_through_a_link():
    Path("link").symlink_to(GPUMEM)
    assert jobs.run(["./link", "path"]).stdout == f"{LIBRARY.resolve()}\n"


def test_an_incomplete_installation_says_what_it_lacks():
    Path("bin").mkdir()
    shutil.copy(GPUMEM, "bin")
    assert "lib/libgpumem.so" in jobs.run(["bin/gpumem", "path"], status=2).stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "choose one of"),
        ("launch", "unexpected 'launch'"),
        ("run", "after --"),
        ("run touch ran", "put -- before the command"),
        ("run --colour red -- touch ran", "unexpected '--colour'"),
        ("run --mode fast -- touch ran", "--mode: 'fast'"),
        ("run --policy reserve:20 -- touch ran", "--policy"),
        ("run --no-fallback=maybe -- touch ran", "no-fallback"),
        ("simulate -- touch ran", "--memory is required"),
        ("simulate --memory 20 -- touch ran", "ambiguous"),
        ("simulate --memory 50% -- touch ran", "is not a size"),
        ("simulate --memory 0 -- touch ran", "is not a size"),
        ("simulate --memory 1G --gpus 0 -- touch ran", "--gpus"),
        ("simulate --memory 1G --gpus two -- touch ran", "--gpus"),
        ("simulate --memory 1G --context-overhead 2G -- touch ran", "leaves nothing"),
        ("simulate --memory 1G --max-steps 0 -- touch ran", "--max-steps"),
        ("simulate --memory 1G --stats missing/stats.json -- touch ran", "--stats"),
    ],
)
def test_bad_input_gets_one_line_and_nothing_runs(words, complaint):
    job = jobs.run([GPUMEM, *words.split()], status=2)
    assert complaint in job.stderr
    assert len(job.stderr.splitlines()) == 1
    assert not Path("ran").exists()


@both_commands
def test_flags_override_the_environment_and_earlier_flags(command):
    flags = ["--log-level", "debug", "--log-level", "quiet"]
    env = {"GPUMEM_LOG_LEVEL": "info"}
    assert variable("GPUMEM_LOG_LEVEL", [*command, *flags], env=env) == "quiet"
    assert variable("GPUMEM_STRICT", [*command, "--no-fallback"]) == "1"
    assert variable("GPUMEM_STRICT", [*command, "--no-fallback", "--no-fallback=0"]) == "0"


@both_commands
def test_the_library_is_preloaded_first_and_earlier_preloads_stay(command):
    preloads = variable("LD_PRELOAD", command, env={"LD_PRELOAD": "libm.so.6"}).split(":")
    assert (preloads[0], preloads[-1]) == (str(LIBRARY.resolve()), "libm.so.6")


@both_commands
def test_the_commands_arguments_output_and_status_are_its_own(command):
    script = 'printf "%s|" "$@"; exit 7'
    words = ["--help", "--", "", "a b"]
    job = jobs.run([*command, "--", "sh", "-c", script, "sh", *words], status=7)
    assert job.stdout == "--help|--||a b|"


@both_commands
def test_death_by_a_signal_is_passed_on_and_leaves_no_files(command):
    Path("temporary").mkdir()
    env = {"TMPDIR": str(Path("temporary").resolve())}
    script = 'ls "$TMPDIR"; kill -TERM $$'
    job = jobs.run([*command, "--", "sh", "-c", script], status=-signal.SIGTERM, env=env)
    assert job.stdout.startswith("gpumem-")
    assert not list(Path("temporary").iterdir())


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("./text", 126)])
def test_a_command_that_cannot_run_gets_the_shells_status(program, status):
    Path("text").write_text("")
    job = jobs.run([*RUN, "--", program], status=status)
    assert f"cannot run '{program}'" in job.stderr
    assert UNUSED_WARNING not in job.stderr


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_signals_are_forwarded(name):
    number = signal.Signals[f"SIG{name}"]
    # A test runner in the background may have been started with the signal ignored.
    command = ["env", f"--default-signal={name}", *RUN]
    with start_waiting(command, f"trap 'exit 9' {name}; echo; while :; do sleep 0.01; done") as run:
        run.send_signal(number)
        assert run.wait(timeout=60) == 9


def test_killing_gpumem_kills_the_command(monkeypatch):
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    with start_waiting(RUN, "echo; sleep 2 >/dev/null; echo survived") as run:
        run.kill()
        assert run.stdout.read() == b""


@pytest.mark.parametrize(
    ("flags", "script", "warns"),
    [
        ([], "true", True),
        (["--mode", "off"], "true", False),
        ([], 'echo >> "$LIBGPUMEM_USE_MARKER"', False),
    ],
)
def test_it_warns_only_if_the_library_was_wanted_and_unused(flags, script, warns):
    assert (UNUSED_WARNING in jobs.run([*RUN, *flags, "--", "sh", "-c", script]).stderr) == warns


def test_it_works_from_a_folder_with_a_space_and_a_colon():
    prefix = Path("my tools:v1").resolve()
    shutil.copytree(LIBRARY.parent, prefix / "lib", symlinks=True)
    (prefix / "bin").mkdir()
    shutil.copy(GPUMEM, prefix / "bin")
    command = [prefix / "bin" / "gpumem", *SIMULATE[1:], "--mode", "off"]
    job = jobs.run([*command, "--", "cat", "/proc/self/maps"], env={"TMPDIR": str(prefix)})
    assert f"{prefix}/lib/libgpumem.so" in job.stdout
    assert f"{prefix}/lib/gpumem-sim/libcuda.so.1" in job.stdout
    assert len(job.with_answer_apart().stderr.splitlines()) == 1  # The banner.


def test_the_banner_says_that_values_are_meaningless():
    job = jobs.run([*SIMULATE, "--gpus", "2", "--mode", "off", "--", "true"])
    assert "2 simulated GPUs of 1 GiB" in job.stderr
    assert "computed values, and files written from them, are meaningless" in job.stderr
    assert job.stdout == ""


def test_a_simulation_stops_after_ten_steps_unless_told_otherwise():
    assert variable("GPUMEM_MAX_STEPS", SIMULATE) == "10"
    assert variable("GPUMEM_MAX_STEPS", SIMULATE, env={"GPUMEM_MAX_STEPS": "3"}) == "3"
    assert variable("GPUMEM_MAX_STEPS", [*SIMULATE, "--max-steps", "all"]) == "all"
    assert variable("GPUMEM_MAX_STEPS", RUN, status=1) == ""


def test_stats_are_written_even_if_the_command_fails():
    job = jobs.simulate(["false"], status=1)
    assert job.stats["devices"] == [{"peak_bytes": 0, "last_bytes": 0}]


@pytest.mark.parametrize(
    ("flags", "overhead"),
    [([], 128), (["--memory", "24GiB"], 512), (["--context-overhead", "25%"], 256)],
)
def test_a_context_takes_its_overhead(flags, overhead):
    source = """
import ctypes
free, total = ctypes.c_size_t(), ctypes.c_size_t()
ctypes.CDLL("libcudart.so.13").cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
print(total.value - free.value)
"""
    job = jobs.run([*SIMULATE, *flags, "--mode", "off", "--", sys.executable, "-c", source])
    assert job.result == overhead * MIB
