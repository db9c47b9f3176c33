"""The comparison's results, as text and as JSON."""

import shlex
import textwrap
from collections.abc import Sequence

from benchmarks.comparison import Measure, Result
from benchmarks.programs import find_program
from benchmarks.runs import ALLOCATORS
from benchmarks.table import SIMULATED, align

TITLES = {
    Measure.FIT: "Card needed, MiB. Limit: the smallest that the default allocator fits",
    Measure.HELD: "Held after empty_cache, MiB. Limit: 1.05 x default + 64",
    Measure.DRIVER: "Modelled driver time, ms. Limit: 1.5 x expandable + 100; for CUDA, default",
}


def _table(results: Sequence[Result]) -> list[str]:
    allocators = [name for name in ALLOCATORS if any(name in each.figures for each in results)]
    lines = [["program", *allocators, "limit", "gpumem/limit", "target"]]
    for result in results:
        figures = [*map(result.figures.get, allocators), result.limit]
        cells = ["-" if figure is None else f"{figure:,.0f}" for figure in figures]
        verdict = "met" if result.met else "MISSED"
        lines.append([result.program, *cells, f"{result.ratio:.3f}", verdict])
    return align(lines, left=("program",))


def as_text(results: Sequence[Result]) -> str:
    tables = [
        "\n".join([title, *_table(chosen)])
        for measure, title in TITLES.items()
        if (chosen := [result for result in results if result.measure is measure])
    ]
    return "\n\n".join([*tables, SIMULATED])


def how_to_reproduce(result: Result) -> str:
    """The command, followed by the program's phases."""
    command = ["scripts/benchmark", "programs", result.program, "--measures", result.measure.value]
    phases = textwrap.indent(find_program(result.program).description, "    ")
    return f"{shlex.join(command)}\n{phases}"


def as_json(results: Sequence[Result]) -> dict[str, object]:
    rows = [
        {
            "program": result.program,
            "measure": result.measure.value,
            "unit": "ms" if result.measure is Measure.DRIVER else "MiB",
            **result.figures,
            "limit": result.limit,
            "met": result.met,
        }
        for result in results
    ]
    return {"simulated": True, "rows": rows}
