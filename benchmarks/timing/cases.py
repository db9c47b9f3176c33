"""The tables of small programs that race against stock, by the label of each row."""

import sys
from dataclasses import dataclass, replace

from benchmarks.timing import race


@dataclass(frozen=True)
class Case:
    command: race.Command
    flags: race.Command = tuple(race.WITH_GPUMEM)
    warm_up: int = 6
    rounds: int = 30


def python(worker: str, *arguments: object) -> Case:
    return Case([sys.executable, "-m", f"benchmarks.timing.{worker}_worker", *map(str, arguments)])


def driver(kind: str, threads: int) -> Case:
    return Case([race.PROGRAMS / "driver_worker", kind, str(threads)], warm_up=2, rounds=12)


LOOPS = {
    "PyTorch: x = x * 0.5, 1 KiB": python("pytorch", "eager", 1 << 10),
    "PyTorch: x = x * 0.5, 4 MiB": python("pytorch", "eager", 4 << 20),
    "PyTorch: results collected and stacked": python("pytorch", "collecting"),
    "PyTorch: a small model's inference": python("pytorch", "inference"),
    "PyTorch: a hand-written update": python("pytorch", "autograd"),
    "PyTorch: a small model with SGD": python("pytorch", "optimizer"),
    "PyTorch: 400 threads": replace(python("pytorch", "threads", 400), warm_up=2, rounds=12),
    "JAX: x = x + x": python("jax", "eager"),
    "JAX: a small jitted function": python("jax", "jitted"),
}

# JAX's buffers are hidden in observe mode.
OBSERVED = {
    label: replace(case, flags=race.OBSERVING)
    for label, case in LOOPS.items()
    if any(word in label for word in ("1 KiB", "SGD", "threads"))
}

CALLS = {
    f"{call}, {holes:,} holes": replace(python("pytorch", call, holes), warm_up=2, rounds=12)
    for call, few in {
        "allocation": 1000,
        "memory_allocated": 10_000,
        "memory_stats_as_nested_dict": 10_000,
        "reset_peak_memory_stats": 10_000,
        "mem_get_info": 10_000,
        "memory_snapshot": 1000,
    }.items()
    for holes in (few, 10 * few)
}

DRIVER = {
    "cuMemAlloc": driver("plain", 1),
    "cuMemAllocAsync": driver("stream-ordered", 1),
    "cuMemAllocAsync, 400 threads": driver("stream-ordered", 400),
}
