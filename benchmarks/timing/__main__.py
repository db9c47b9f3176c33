"""Times the host's work under gpumem, as ratios to a peer in the same run.

  allocator  Allocate plus free through PyTorch's C++ allocator, against the native one
  step       A whole training step of Llama 1B with diagnosis on, against stock PyTorch
  scaling    The arena with 1,000,000 live blocks, against 100,000
  loops      Tight loops in PyTorch and JAX, and 400 threads, against stock
  observe    Some of those loops in observe mode
  calls      Allocation, statistics and snapshots among holes, and among ten times as many
  driver     Allocate plus free through the driver's API, with its modelled time, against the driver
  commands   `gpumem replay` and `gpumem report` on a job, against a job a tenth as long

All are CPU times on this host, with a simulated GPU that skips kernels. None is a GPU measurement.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from benchmarks.timing import cases, race

STEP_WORKER: race.Command = [sys.executable, "-m", "benchmarks.timing.step_worker"]
RECORDED_STEPS = 20
FEW_BLOCKS, MANY_BLOCKS = 100_000, 1_000_000


def print_race(heats: list[race.Heat], unit: str, nanoseconds_per_unit: float) -> None:
    print(f"  {len(heats)} heats of {len(heats[0]['stock'])} rounds")
    print(f"  {'':8} {'median':>12}   ratio to stock (95% interval)")
    for runner in race.RUNNERS:
        time = race.median_time(heats, runner) / nanoseconds_per_unit
        ratio = "" if runner == "stock" else race.ratio_to_stock(heats, runner)
        print(f"  {runner:8} {time:9.1f} {unit}   {ratio}".rstrip(), flush=True)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def record_llama(trace: Path, steps: int) -> None:
    with race.start_worker(["--trace", trace, *race.WITH_GPUMEM], STEP_WORKER) as worker:
        for _ in range(steps):
            worker.take_turn()


def time_allocator(options: argparse.Namespace) -> None:
    source = options.trace or f"{RECORDED_STEPS} steps of Llama 1B"
    print(f"Allocate plus free through PyTorch's C++ allocator, replaying {source}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        trace = options.trace or Path(folder) / "llama.trace"
        if not options.trace:
            record_llama(trace, RECORDED_STEPS)
        command = [race.PROGRAMS / "allocator_worker", trace]
        heats = [race.run_heat(command, 3, options.rounds or 24) for _ in range(options.heats)]
    print_race(heats, "ns", 1)


def time_step(options: argparse.Namespace) -> None:
    print("A training step of Llama 1B, kernels skipped, diagnosis on", flush=True)
    heats = [race.run_heat(STEP_WORKER, 12, options.rounds or 120) for _ in range(options.heats)]
    print_race(heats, "ms", 1e6)


def time_scaling(options: argparse.Namespace) -> None:
    print("Free plus allocate in the arena, among live blocks of mixed sizes", flush=True)
    times: dict[str, list[float]] = defaultdict(list)
    sizes: dict[str, float] = {}
    for _ in range(options.heats):
        output = subprocess.check_output(
            [race.PROGRAMS / "arena_scaling", "--benchmark_format=json"]
        )
        for run in json.loads(output)["benchmarks"]:
            case = run["name"].split("/", 1)[1].rsplit("/", 1)[0]
            times[case].append(run["cpu_time"])
            sizes[case] = run["bytes_per_block"]

    print(f"  {options.heats} heats; {FEW_BLOCKS:,} blocks, then {MANY_BLOCKS:,}")
    print(f"  {'':16} {'median ns':>13} {'bytes a block':>15}   ratio of times (range)")
    for ledger, label in enumerate(["arena", "with the ledger"]):
        few, many = (f"blocks:{count}/ledger:{ledger}" for count in (FEW_BLOCKS, MANY_BLOCKS))
        ratios = [slow / fast for slow, fast in zip(times[many], times[few], strict=True)]
        print(
            f"  {label:16}"
            f" {statistics.median(times[few]):6.0f} {statistics.median(times[many]):6.0f}"
            f" {sizes[few]:8.0f} {sizes[many]:6.0f}"
            f"   {spread(ratios)}"
        )


def time_cases(title: str, table: Mapping[str, cases.Case], options: argparse.Namespace) -> None:
    print(f"{title}\n  {'':42} {'stock us':>9} {'gpumem us':>10}   {'ratio to stock':26} control")
    for label, case in table.items():
        if options.only and options.only not in label:
            continue
        rounds = options.rounds or case.rounds
        heats = [
            race.run_heat(case.command, case.warm_up, rounds, case.flags)
            for _ in range(options.heats)
        ]
        stock, gpumem = (race.median_time(heats, runner) / 1e3 for runner in ("stock", "gpumem"))
        ratio, control = (race.ratio_to_stock(heats, runner) for runner in ("gpumem", "control"))
        print(f"  {label:42} {stock:9.2f} {gpumem:10.2f}   {ratio!s:26} {control}", flush=True)


def cpu_seconds(command: race.Command) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_commands(options: argparse.Namespace) -> None:
    few, many = RECORDED_STEPS, 10 * RECORDED_STEPS
    print(f"Commands on the trace of Llama 1B, for {few} steps and then {many}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        traces = [Path(folder) / f"{steps}.trace" for steps in (few, many)]
        for trace, steps in zip(traces, (few, many), strict=True):
            record_llama(trace, steps)
        print(f"  {'':8} {'median ms':>15}   ratio of times (range)")
        for name in ("replay", "report"):
            heats = [
                [1e3 * cpu_seconds([race.GPUMEM, name, trace]) for trace in traces]
                for _ in range(options.heats)
            ]
            short, long = (statistics.median(times) for times in zip(*heats, strict=True))
            print(f"  {name:8} {short:7.0f} {long:7.0f}   {spread([b / a for a, b in heats])}")


BENCHMARKS: dict[str, Callable[[argparse.Namespace], None]] = {
    "allocator": time_allocator,
    "step": time_step,
    "scaling": time_scaling,
    "loops": partial(time_cases, "One pass of a tight loop", cases.LOOPS),
    "observe": partial(time_cases, "One pass of a tight loop, in observe mode", cases.OBSERVED),
    "calls": partial(time_cases, "One call in PyTorch", cases.CALLS),
    "driver": partial(time_cases, "Allocate plus free, with modelled driver time", cases.DRIVER),
    "commands": time_commands,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark-timing",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="what to run (default: all)")
    parser.add_argument(
        "--trace", type=Path, help="what `allocator` replays (default: a Llama, recorded now)"
    )
    parser.add_argument(
        "--heats", type=positive, default=5, help="sets of fresh processes (default: 5)"
    )
    parser.add_argument(
        "--rounds", type=positive, help="turns in a heat (default: each benchmark's own)"
    )
    parser.add_argument("--only", metavar="TEXT", help="of a table, run the rows that have TEXT")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(BENCHMARKS)}")

    print("CPU time on this host, with a simulated GPU. The control is a second stock process.")
    try:
        for name in options.names or BENCHMARKS:
            print()
            BENCHMARKS[name](options)
    except (race.WorkerError, subprocess.CalledProcessError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
