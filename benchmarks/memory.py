"""Runs PyTorch and JAX workloads on a simulated 80 GiB GPU, under their own allocators and gpumem.

Prints one table, from the simulator's own counts. The status is 1 if a run failed or had a
violation; running out of memory is a result, not a failure.

`scripts/benchmark programs` and `scripts/benchmark search` compare the allocators on programs that
are not training loops. Each has its own --help.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence

from benchmarks import table
from benchmarks.launcher import Launcher, RunError
from benchmarks.measurement import measure, measure_on_tight_card
from benchmarks.runs import ALLOCATORS, ALLOCATORS_OF, Gpu, Run
from benchmarks.workloads import WORKLOADS, Size, describe_workloads


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description=__doc__,
        epilog=describe_workloads(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add_choices(flag: str, choices: list[str], default: list[str], text: str) -> None:
        parser.add_argument(
            flag, nargs="+", choices=choices, default=default, metavar="NAME", help=text
        )

    add_choices("--workloads", [*WORKLOADS], [*WORKLOADS], "of those below (default: all)")
    add_choices(
        "--allocators", [*ALLOCATORS], [*ALLOCATORS], f"of {', '.join(ALLOCATORS)} (default: all)"
    )
    add_choices(
        "--gpu",
        [gpu.value for gpu in Gpu],
        [Gpu.IDLE.value],
        "idle: work ends as it is issued (the default); busy: it is held back and checked, as by "
        "--strict; stalling: the same, and mapping calls wait for it",
    )
    parser.add_argument(
        "--tight", action="store_true", help="also try each on a card of 1.01 times peak live"
    )
    parser.add_argument(
        "--check-operators",
        action="store_true",
        help="check every operator's tensors too; slow, and it changes what PyTorch allocates",
    )
    parser.add_argument("--small", action="store_true", help="at the sizes that the tests use")
    parser.add_argument("--steps", type=int, metavar="N", help="instead of each workload's own")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the varying shapes")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    options = parser.parse_args(arguments)
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.check_operators and Gpu.IDLE.value in options.gpu:
        parser.error("--check-operators needs --gpu busy or --gpu stalling")
    if not plan(options):
        parser.error("expandable is for PyTorch's workloads, and growing for JAX's")
    return options


def plan(options: argparse.Namespace) -> list[Run]:
    return [
        Run(
            workload,
            ALLOCATORS[allocator],
            size=Size.SMALL if options.small else Size.FULL,
            steps=options.steps,
            seed=options.seed,
            gpu=Gpu(gpu),
            check_operators=options.check_operators,
        )
        for workload, gpu, allocator in itertools.product(
            options.workloads, options.gpu, options.allocators
        )
        if ALLOCATORS[allocator] in ALLOCATORS_OF[WORKLOADS[workload].framework]
    ]


def benchmark(launcher: Launcher, options: argparse.Namespace) -> int:
    """Prints the results, and gives the exit status. One failure does not lose the other rows."""
    runs = plan(options)
    rows = []
    for number, run in enumerate(runs, start=1):
        title = f"{run.workload}, {run.allocator.name}, {run.gpu.value} GPU"
        print(f"[{number}/{len(runs)}] {title}", file=sys.stderr)
        try:
            usual = measure(launcher, run)
            tight = measure_on_tight_card(launcher, run) if options.tight else None
        except RunError as error:
            print(f"benchmark: {error}", file=sys.stderr)
            continue
        rows.append(table.Row(usual, tight))
        for measurement in (usual, tight):
            if measurement and measurement.violations:
                print(measurement.log, file=sys.stderr)
    if rows:
        print(json.dumps(table.as_json(rows), indent=2) if options.json else table.as_text(rows))
    return int(len(rows) < len(runs) or any(row.violations for row in rows))


def main() -> int:
    options = parse_options(None)
    try:
        with Launcher() as launcher:
            return benchmark(launcher, options)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
