"""The library and the unit tests under ASan with UBSan, and under TSan."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import jobs
from support.jobs import PROGRAMS
from support.preloads import preloading, system_library

HERE = Path(__file__).parent
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
OPTIONS = {
    "ASAN_OPTIONS": "detect_stack_use_after_return=1",
    "LSAN_OPTIONS": f"suppressions='{HERE / 'lsan.supp'}' print_suppressions=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": f"halt_on_error=1 suppressions='{HERE / 'tsan.supp'}'",
}
# These measure glibc's heap, which the sanitizers replace, or are long and have one thread.
TOO_LONG = "*NothingBehindInMemory:*BytesABlock:*StopsGrowing*:*InAPrefetchedBatch*:*StayBounded"
UNIT_TESTS = {
    "address": dict.fromkeys(
        [
            "arena_test",
            "base_test",
            "bookkeeping_device_test",
            "diagnosis_test",
            "native_own_code_test",
            "python_code_test",
            "settings_test",
            "sharing_test",
            "trace_test",
            "virtual_table_test",
        ],
        f"-{TOO_LONG}",
    ),
    "thread": {
        "arena_test": "*Thread*",
        "base_test": "Mutex*",
        "diagnosis_test": "MonitorTest*",
        "sharing_test": "*",
    },
}
SCENARIOS = [
    "threads_do_everything_at_once",
    "threads_allocate_through_the_exit",
    "ending_threads_allocate_and_free",
    "the_programs_fork_handler_waits_for_an_allocating_thread",
]


def case(kind, name):
    return pytest.param(kind, name, marks=[pytest.mark.release] if kind == "thread" else [])


def built(kind, name):
    path = PROGRAMS / kind / name
    assert path.exists(), f"run: cmake --build build --target sanitized_{kind}"
    return path


@functools.cache
def fixed_layout():
    """GCC 12's sanitizers cannot place their shadows where a kernel randomizes 32 address bits."""
    prefix = ["setarch", "-R"]
    allowed = shutil.which("setarch") and subprocess.run([*prefix, "true"]).returncode == 0
    return prefix if allowed else []


def simulate(kind, command, env=None, **options):
    libraries = [system_library(RUNTIMES[kind]), system_library("libstdc++.so")]
    job = jobs.simulate(
        [*fixed_layout(), *preloading([*libraries, built(kind, "libgpumem.so")], command)],
        memory="2GiB",
        flags=["--strict", "--gpus", "2"],
        env=OPTIONS | {"GPUMEM_TRACE": "job.trace"} | (env or {}),
        **options,
    )
    assert job.events("start")[0]["mode"] == "replace"
    return job


def expect_no_finding(job):
    """A child's finding does not show in the status."""
    assert "Sanitizer" not in job.stderr
    assert "runtime error" not in job.stderr


@pytest.mark.parametrize(
    ("kind", "name"), [case(kind, name) for kind, names in UNIT_TESTS.items() for name in names]
)
def test_a_unit_test(kind, name):
    command = [*fixed_layout(), built(kind, name), f"--gtest_filter={UNIT_TESTS[kind][name]}"]
    job = jobs.run(command, env=OPTIONS | {"RANDOM_JOBS": "1"}, status=None)
    assert job.status == 0, job.stdout[-4000:] + job.stderr
    assert "[       OK ]" in job.stdout


@pytest.mark.parametrize(
    ("kind", "name"), [case(kind, name) for kind in RUNTIMES for name in SCENARIOS]
)
def test_a_threaded_program(kind, name):
    env = {"GPUMEM_POLICY": "release-idle"}
    expect_no_finding(simulate(kind, [PROGRAMS / "process_scenarios", name], env))


def test_every_scenario_of_the_driver():
    program = PROGRAMS / "driver_scenarios"
    for name in jobs.simulate([program]).stdout.split():
        # In a forked child, what the other threads had is out of reach.
        env = {"ASAN_OPTIONS": "detect_leaks=0"} if "fork" in name else {}
        expect_no_finding(simulate("address", [program, name], env))


def test_pythons_collector_frees_tensors_inside_the_librarys_callbacks():
    script = HERE / "collector.py"
    # Python and PyTorch free little at exit.
    env = {"ASAN_OPTIONS": "detect_leaks=0 malloc_context_size=2"}
    job = simulate("address", [sys.executable, script], env)
    expect_no_finding(job)
    places = {"<gpumem steps>", "<gpumem memory_stats>", "<gpumem snapshots>", "observer"}
    assert places <= set(job.result["finalized_in"])
    assert job.result["left"] == 0
    assert job.result["agree"]
    assert "kept" in job.events("leak")[-1]["holder"]
