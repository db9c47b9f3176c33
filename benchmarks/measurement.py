"""Measures one allocator on one workload.

with Launcher() as launcher:
    measure(launcher, Run("gpt2", GPUMEM)).figures.efficiency
"""

from dataclasses import dataclass, replace

from benchmarks.figures import Figures, figures
from benchmarks.launcher import Launcher, RunError
from benchmarks.runs import BASELINE_OF, Gpu, Outcome, Run
from benchmarks.units import GIB
from benchmarks.workloads import WORKLOADS

# The default allocator waits only when the card is full, and this one never is.
BASELINE_CARD_BYTES = 4096 * GIB
TIGHT_CARD_PERCENT = 101


@dataclass(frozen=True)
class Measurement:
    run: Run
    peak_live_bytes: int
    figures: Figures | None  # None if it ran out of memory.
    violations: int
    log: str


def _baseline(launcher: Launcher, run: Run) -> tuple[Outcome, int]:
    """The job as it runs with no allocator in its way, and its peak of live bytes."""
    allocator = BASELINE_OF[WORKLOADS[run.workload].framework]
    outcome = launcher.launch(
        replace(run, allocator=allocator, card_bytes=BASELINE_CARD_BYTES, gpu=Gpu.IDLE)
    )
    if not outcome.finished or outcome.peak_live_bytes is None:
        raise RunError(f"{run.workload} ran out of memory on the baseline's card")
    return outcome, outcome.peak_live_bytes


def measure(launcher: Launcher, run: Run) -> Measurement:
    baseline, peak_live_bytes = _baseline(launcher, run)
    outcome = launcher.launch(run)
    start = launcher.launch(Run(run.workload, run.allocator, steps=0)).final
    return Measurement(
        run=run,
        peak_live_bytes=peak_live_bytes,
        figures=figures(outcome, baseline, start) if outcome.finished else None,
        violations=outcome.final.violations,
        log=outcome.log,
    )


def measure_on_tight_card(launcher: Launcher, run: Run) -> Measurement:
    """The same, on a card of 1.01 times the job's peak of live bytes."""
    _, peak_live_bytes = _baseline(launcher, run)
    return measure(launcher, replace(run, card_bytes=peak_live_bytes * TIGHT_CARD_PERCENT // 100))
