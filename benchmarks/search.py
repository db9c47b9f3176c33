"""Finds the generated programs on which gpumem is furthest behind, and cuts them down."""

from collections.abc import Callable, Iterable

from benchmarks.comparison import Measure, Result
from benchmarks.programs import generated_name
from benchmarks.programs.generator import generate
from benchmarks.programs.phases import allocates

# A phase is dropped if at least this share of the excess over the limit remains without it.
KEPT_EXCESS = 0.9


def worst(results: Iterable[Result], measure: Measure, count: int) -> list[Result]:
    chosen = (result for result in results if result.measure is measure)
    return sorted(chosen, key=lambda result: -result.ratio)[:count]


def shrink(seed: int, miss: Result, measure_again: Callable[[str], Result | None]) -> Result:
    """The result of the seed's program without the phases that its miss does not need."""
    phases = generate(seed)
    needed = list(range(len(phases)))
    for phase in reversed(needed.copy()):
        fewer = [other for other in needed if other != phase]
        if not any(allocates(phases[number]) for number in fewer):
            continue
        result = measure_again(generated_name(seed, fewer))
        if result and result.ratio - 1 >= KEPT_EXCESS * (miss.ratio - 1):
            needed, miss = fewer, result
    return miss
