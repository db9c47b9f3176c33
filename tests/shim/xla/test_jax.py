"""JAX's CUDA wheels, unmodified, on two simulated GPUs of 80 GiB."""

import os
import re
import sys
from pathlib import Path

import pytest
from support import forks, jobs, schema
from support.jobs import GIB, MIB

SCRIPT = Path(__file__).with_name("cases.py")
PATHS = os.pathsep.join(str(jobs.ROOT / folder) for folder in (".", "tests"))
NO_PREALLOCATION = "XLA_PYTHON_CLIENT_PREALLOCATE=false,XLA_CLIENT_MEM_FRACTION=0.5"
LOOPS = ["train", "train_donating", "train_sharded"]
CASES = [
    *LOOPS,
    "train,GPUMEM_POLICY=hold-peak",
    "train,GPUMEM_MAX_STEPS=12",
    "train_layers",
    "train_layers_and_keep",
    "keep_outputs",
    "keep_sharded_outputs",
    "keep_outputs,GPUMEM_MODE=observe,XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async",
    "keep_outputs_until_full",
    "recompile",
    "sharded_function_does_not_fit",
    "features",
    "autotune",
    "describe",
    "describe,GPUMEM_MODE=off",
    f"describe,{NO_PREALLOCATION}",
    f"describe,{NO_PREALLOCATION},GPUMEM_MODE=off",
    "describe,GPUMEM_LIMIT=8GiB",
    "describe,GPUMEM_MODE=observe",
    "describe,XLA_PYTHON_CLIENT_ALLOCATOR=bfc",
]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """A violation of stream order in any of them fails them all."""
    os.chdir(tmp_path_factory.mktemp("jax"))
    flags = ["--gpus", "2", "--strict"]
    return forks.run(SCRIPT, CASES, memory="80GiB", flags=flags, env={"PYTHONPATH": PATHS})


def line_of(text, script=SCRIPT):
    lines = script.read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, start=1) if text in line]
    return number


def growing(job):
    return [event for event in job.events("leak") if event["state"] == "growing"]


def test_a_freed_buffer_still_has_a_device_as_under_xlas_own_allocator(cases):
    assert cases["describe"].result["query"] == 0
    assert cases["describe,GPUMEM_MODE=off"].result["query"] == 0


def test_a_buffer_is_not_one_of_which_nccls_registration_demands_a_handle(cases):
    assert cases["describe"].result["legacy_ipc"]


def test_a_large_buffers_range_is_whole_host_pages_as_a_dma_buf_needs(cases):
    base, size = cases["describe"].result["odd_range"]
    assert (base % 4096, size % 4096) == (0, 0) and size >= 3_000_001


def test_idle_memory_counts_as_free_despite_xlas_release_threshold(cases):
    # Another thread may free a buffer between the two readings.
    assert cases["train"].result["spare"] <= 0


@pytest.mark.parametrize("loop", LOOPS)
def test_every_buffer_comes_from_the_arena_and_the_priming_request_maps_nothing(cases, loop):
    job = cases[loop]
    assert job.result["forwarded"] == 0
    summaries = job.events("summary")
    assert len(summaries) == (2 if loop == "train_sharded" else 1)
    for summary in summaries:
        live = job.result["stats"][summary["device"]]["peak_bytes_in_use"]
        # XLA leaves out the buffers that NCCL takes, 8 MiB on the simulator.
        assert summary["peak_live_bytes"] == live + (8 * MIB if loop == "train_sharded" else 0)
        assert summary["peak_held_bytes"] <= summary["peak_live_bytes"] + 16 * MIB


def test_a_loop_with_one_gib_live_holds_one_gib(cases):
    (summary,) = cases["train"].events("summary")
    assert summary["peak_live_bytes"] == pytest.approx(GIB, rel=0.05)
    assert summary["peak_live_bytes"] / summary["peak_held_bytes"] >= 0.99


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_maps_nothing_from_its_fifth_step(cases, loop):
    assert cases[loop].result["late mapping calls"] == 0


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loops_steps_are_found_and_its_kept_losses_are_no_leak(cases, loop):
    # The passes that compile have other stacks, and may count as set-up.
    assert 21 <= cases[loop].events("summary")[0]["steps"] <= 24
    assert cases[loop].events("leak") == []


def test_a_state_that_is_not_donated_is_held_twice_and_no_more(cases):
    (summary,) = cases["train_layers"].events("summary")
    # A third copy would make it 0.68. The plan's last block and one page's rest make it 0.94.
    assert summary["peak_live_bytes"] / summary["peak_held_bytes"] >= 0.93


def test_the_holder_of_a_kept_output_is_not_the_state_born_beside_it(cases):
    job = cases["train_layers_and_keep"]
    assert [leak["bytes_per_step"] for leak in growing(job)] == [32 * MIB]
    assert "list `kept`" in job.stderr


def test_hold_peak_finds_the_loop(cases):
    assert "holding 1.08 GiB of GPU 0" in cases["train,GPUMEM_POLICY=hold-peak"].stderr


def test_a_job_stops_after_its_last_step(cases):
    job = cases["train,GPUMEM_MAX_STEPS=12"]
    assert (job.stdout, job.events("summary")[0]["steps"]) == ("", 12)


@pytest.mark.parametrize(
    ("case", "devices"),
    [
        ("keep_outputs", 1),
        ("keep_sharded_outputs", 2),
        ("keep_outputs,GPUMEM_MODE=observe,XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async", 1),
    ],
)
def test_kept_outputs_are_a_leak_at_the_calling_line_whichever_thread_allocates(
    cases, case, devices
):
    leaks = growing(cases[case])
    assert sorted(leak["device"] for leak in leaks) == list(range(devices))
    for leak in leaks:
        assert (leak["file"], leak["line"]) == (str(SCRIPT), line_of("output = predict("))
        assert leak["bytes_per_step"] == 64 * MIB // devices
    assert re.search(r"held by.*outputs", cases[case].stderr, re.IGNORECASE)


def test_a_leak_that_fills_the_card_is_the_cause(cases):
    job = cases["keep_outputs_until_full"]
    assert "RESOURCE_EXHAUSTED" in job.result
    assert [event["cause"] for event in job.events("oom")] == ["leak"]


def test_a_leak_by_recompiling_gives_the_number_of_compilations(cases):
    assert growing(cases["recompile"])[0]["line"] == line_of("weights = shift(")
    assert re.search(r"\d+ compilations", cases["recompile"].stderr)
    assert "compilation" not in cases["keep_outputs"].stderr


def test_a_failure_on_xlas_own_thread_names_the_function_and_its_sizes_on_that_device(cases):
    failure = cases["sharded_function_does_not_fit"].events("oom")[0]
    assert failure["function"] == {
        "name": "double",
        "input_bytes": 40 * GIB,
        "output_bytes": pytest.approx(50 * GIB, abs=64),  # With XLA's table of the outputs.
        "scratch_bytes": 0,
        "donatable_bytes": 40 * GIB,
    }


def test_the_autotuners_loop_is_not_the_programs(cases):
    (summary,) = cases["autotune"].events("summary")
    assert cases["autotune"].result > 10
    assert (summary["steps"], summary["peak_live_bytes"] < 8 * MIB) == (0, True)


def test_constants_libraries_loops_collectives_and_copies_run(cases):
    assert cases["features"].result is True


@pytest.mark.parametrize(
    ("case", "limit", "replaced"),
    [
        ("describe", 60 * GIB, "JAX's preallocation of 75%"),
        (f"describe,{NO_PREALLOCATION}", 40 * GIB, "JAX's caching allocator"),
    ],
)
def test_the_program_and_its_compiler_see_what_they_do_in_stock_jax(cases, case, limit, replaced):
    ours, stock = cases[case].result, cases[f"{case},GPUMEM_MODE=off"].result
    assert ours["stats"]["bytes_limit"] == stock["stats"]["bytes_limit"] == limit
    assert set(stock["stats"]) - set(ours["stats"]) == {"pool_bytes", "peak_pool_bytes"}
    assert ours["scratch"] == stock["scratch"]
    assert ours["allocator variable"] is None
    assert cases[case].stderr.splitlines()[0].endswith(f"policy grow; replaces {replaced}")


def test_jax_takes_its_share_of_the_limit(cases):
    assert cases["describe,GPUMEM_LIMIT=8GiB"].result["stats"]["bytes_limit"] == 6 * GIB


@pytest.mark.parametrize(
    ("setting", "undoing"),
    [
        ("XLA_PYTHON_CLIENT_ALLOCATOR=bfc", "unset XLA_PYTHON_CLIENT_ALLOCATOR"),
        ("GPUMEM_MODE=observe", "set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async"),
    ],
)
def test_xla_keeps_its_allocator_if_asked_with_a_line_on_what_that_hides(cases, setting, undoing):
    job = cases[f"describe,{setting}"]
    assert job.result["stats"]["pool_bytes"] == 60 * GIB
    (line,) = [line for line in job.stderr.splitlines() if "JAX" in line]
    assert job.stderr.startswith("gpumem: version")
    assert "hides its buffers" in line and line.endswith(undoing)


def example(name, memory, *arguments, status=0):
    script = jobs.ROOT / "examples" / name
    job = jobs.simulate([sys.executable, script, *arguments], memory=memory, status=status)
    assert "not modelled" not in job.stderr
    schema.validated(job.report)
    return job


def test_one_huge_scratch_request_is_the_cause_and_accumulation_the_cure():
    job = example("jax_scratch_too_large.py", "80GiB", status=1)
    (failure,) = job.events("oom")
    assert (failure["cause"], failure["function"]["name"]) == ("single_request", "train_step")
    assert failure["function"]["scratch_bytes"] == pytest.approx(108 * GIB, rel=0.001)
    assert "No allocator setting can help" in job.stderr and "factor of 1.4" in job.stderr
    assert example("jax_scratch_too_large.py", "80GiB", "--accumulate", "2").events("oom") == []


def test_an_initialisers_inputs_and_outputs_are_the_cause_and_donation_the_cure():
    job = example("jax_no_donation.py", "32GiB", status=1)
    (failure,) = job.events("oom")
    assert (failure["cause"], failure["requested_bytes"]) == ("peak", 112 * MIB)
    assert failure["function"]["donatable_bytes"] == 16.5 * GIB
    verdict = next(line for line in job.stderr.splitlines() if "out of memory on" in line)
    assert "init_state needs 38.05 GiB" in verdict and "112" not in verdict
    assert example("jax_no_donation.py", "32GiB", "--donate").events("oom") == []
