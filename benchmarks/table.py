"""The memory benchmark's results, as text and as JSON."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.figures import FIRST_SETTLED_STEP
from benchmarks.measurement import Measurement
from benchmarks.runs import Gpu
from benchmarks.units import GIB
from benchmarks.workloads import WORKLOADS

SIMULATED = "Counted on a simulated GPU, not measured on a real one."
_TEXT_COLUMNS = ("workload", "kind", "GPU", "allocator")
_LEGEND = {
    "efficiency": "peak live bytes, as requested, over the peak that the device held",
    "VMM": f"mapping calls a step, from step {FIRST_SETTLED_STEP}",
    "malloc": f"cuMemAlloc and cuMemFree calls a step, from step {FIRST_SETTLED_STEP}",
    "waits": f"host waits a step beyond the workload's own, from step {FIRST_SETTLED_STEP}",
    "stalls": f"mapping calls a step that waited for the GPU, from step {FIRST_SETTLED_STEP}",
    "driver ms": "modelled cost of a step's driver calls, over the second half of the steps",
    "1.01 card": "on a card of 1.01 times peak live, and the allocator's waits in that whole run",
}


@dataclass(frozen=True)
class Row:
    usual: Measurement
    tight: Measurement | None = None

    @property
    def violations(self) -> int:
        return self.usual.violations + (self.tight.violations if self.tight else 0)


def _mean(value: float | None) -> str:
    """Only a true zero reads as one."""
    if value is None:
        return "-"
    if value == 0:
        return "0"
    return f"{value:.1f}" if abs(value) >= 0.1 else f"{value:.1g}"


def _cells(row: Row) -> dict[str, str]:
    run, figures = row.usual.run, row.usual.figures
    cells = {
        "workload": run.workload,
        "kind": WORKLOADS[run.workload].kind.value,
        "GPU": run.gpu.value,
        "allocator": run.allocator.name,
        "live GiB": f"{row.usual.peak_live_bytes / GIB:.2f}",
        "held GiB": f"{figures.peak_held_bytes / GIB:.2f}" if figures else "-",
        "efficiency": f"{figures.efficiency:.4f}" if figures else "no fit",
        "VMM": _mean(figures.vmm_calls_per_step if figures else None),
        "malloc": _mean(figures.malloc_calls_per_step if figures else None),
        "waits": _mean(figures.waits_per_step if figures else None),
        "driver ms": _mean(figures.driver_ms_per_step if figures else None),
    }
    if run.gpu is Gpu.STALLING:
        cells["stalls"] = _mean(figures.stalls_per_step if figures else None)
    if run.gpu is not Gpu.IDLE:
        cells["violations"] = str(row.violations)
    if row.tight:
        cells["1.01 card"] = f"fits, {row.tight.figures.waits}" if row.tight.figures else "no fit"
    return cells


def align(lines: Sequence[Sequence[str]], left: Sequence[str]) -> list[str]:
    """The first line has the columns' names. Those not in `left` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column in left else cell.rjust(width)
            for column, cell, width in zip(lines[0], line, widths, strict=True)
        )
        for line in lines
    ]


def as_text(rows: Sequence[Row]) -> str:
    cells = [_cells(row) for row in rows]
    fullest = max(cells, key=len)  # Its columns include every other row's.
    columns = list(fullest)
    lines = [columns, *([row.get(column, "-") for column in columns] for row in cells)]
    legend = [f"{column:12}{_LEGEND[column]}" for column in columns if column in _LEGEND]
    return "\n".join([*align(lines, _TEXT_COLUMNS), "", SIMULATED, *legend])


def _result(measurement: Measurement) -> dict[str, object]:
    return {
        "card_bytes": measurement.run.card_bytes,
        "finished": measurement.figures is not None,
        "violations": measurement.violations,
        **(dataclasses.asdict(measurement.figures) if measurement.figures else {}),
    }


def as_json(rows: Sequence[Row]) -> dict[str, object]:
    def entry(row: Row) -> dict[str, object]:
        run = row.usual.run
        return {
            "workload": run.workload,
            "kind": WORKLOADS[run.workload].kind.value,
            "size": run.size.value,
            "steps": run.steps or WORKLOADS[run.workload].steps,
            "seed": run.seed,
            "gpu": run.gpu.value,
            "allocator": run.allocator.name,
            "peak_live_bytes": row.usual.peak_live_bytes,
            **_result(row.usual),
            **({"tight": _result(row.tight)} if row.tight else {}),
        }

    return {"simulated": True, "rows": [entry(row) for row in rows]}
