"""The table's arithmetic, on counts that are made up."""

import re
from collections import Counter

import pytest

from benchmarks import table
from benchmarks.figures import Figures, figures
from benchmarks.gpusim import Counts
from benchmarks.measurement import Measurement
from benchmarks.runs import DEFAULT, GPUMEM, Gpu, Outcome, Run
from benchmarks.units import GIB

NOTHING = Counts(0, {}, 0, 0, 0)


def outcome(steps, live=3 * GIB, held=4 * GIB):
    """Each of `steps` holds what that step added to the totals."""
    totals, counts = Counter(), []
    for added in ({}, *steps):
        totals.update(added)
        calls = {name: count for name, count in totals.items() if name.startswith("cu")}
        counts.append(Counts(held, calls, totals["microseconds"], totals["stalls"], 0))
    return Outcome(counts, counts[-1], finished=True, peak_live_bytes=live)


def test_efficiency_divides_the_baselines_live_bytes_by_the_runs_held_bytes():
    baseline = outcome([{}], live=3 * GIB, held=6 * GIB)
    assert figures(outcome([{}], live=GIB, held=4 * GIB), baseline, NOTHING).efficiency == 0.75


def test_calls_and_stalls_are_averaged_from_step_5():
    warm_up = [{"cuMemMap": 1000, "cuMemAlloc": 1000, "stalls": 1000}] * 4
    fifth = {"cuMemCreate": 1, "cuMemMap": 2, "cuMemSetAccess": 3, "cuMemAlloc": 2, "stalls": 1}
    sixth = {"cuMemUnmap": 4, "cuMemRelease": 5, "cuMemFree": 1, "cuLaunchKernel": 1000}
    result = figures(outcome([*warm_up, fifth, sixth]), outcome([{}] * 6), NOTHING)
    assert result.vmm_calls_per_step == 7.5
    assert result.malloc_calls_per_step == 1.5
    assert result.stalls_per_step == 0.5


def test_waits_leave_out_the_workloads_own_and_the_start():
    own = {"cuStreamSynchronize": 2}
    fifth = {"cuStreamSynchronize": 3, "cuEventSynchronize": 1, "cuMemFree": 1}
    steps = [own | {"cuCtxSynchronize": 10}, own, own, own, fifth, own]
    start = outcome([{"cuCtxSynchronize": 1}]).final
    result = figures(outcome(steps), outcome([own] * 6), start)
    assert (result.waits_per_step, result.waits) == (1.5, 12)


@pytest.mark.parametrize(
    ("microseconds", "milliseconds"), [([9000, 9000, 1000, 2000], 1.5), ([9000, 500, 1500], 1)]
)
def test_driver_time_is_averaged_over_the_second_half(microseconds, milliseconds):
    run = outcome([{"microseconds": each} for each in microseconds])
    assert figures(run, run, NOTHING).driver_ms_per_step == milliseconds


def test_a_run_of_under_5_steps_has_no_settled_figures():
    run = outcome([{"cuMemMap": 1}] * 4)
    result = figures(run, run, NOTHING)
    assert (result.vmm_calls_per_step, result.waits_per_step) == (None, None)


def test_the_table_tells_zero_from_little_and_a_fit_from_none():
    fitted = Figures(4 * GIB, 0.75, 1 / 36, 0, 2, 0.5, None, waits=7)
    stalling = Measurement(Run("gpt2", GPUMEM, gpu=Gpu.STALLING), 3 * GIB, fitted, 1, "")
    failed = Measurement(Run("gpt2", DEFAULT), 3 * GIB, None, 0, "")
    rows = [table.Row(failed, failed), table.Row(stalling, stalling)]

    header, *lines = (re.split(" {2,}", line) for line in table.as_text(rows).splitlines()[:3])
    first, second = (dict(zip(header, line, strict=True)) for line in lines)
    assert (first["efficiency"], first["stalls"], first["1.01 card"]) == ("no fit", "-", "no fit")
    assert second == {
        "workload": "gpt2",
        "kind": "repeating",
        "GPU": "stalling",
        "allocator": "gpumem",
        "live GiB": "3.00",
        "held GiB": "4.00",
        "efficiency": "0.7500",
        "VMM": "0.03",
        "malloc": "0",
        "waits": "2.0",
        "driver ms": "-",
        "stalls": "0.5",
        "violations": "2",
        "1.01 card": "fits, 7",
    }
    assert [row["tight"]["finished"] for row in table.as_json(rows)["rows"]] == [False, True]
