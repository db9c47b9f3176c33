"""Draws programs at random. A recipe gives the same program on every machine."""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.programs import phases
from benchmarks.programs.phases import Phase
from benchmarks.units import GIB, KIB, MIB

T = TypeVar("T")

# A pattern has about its budget live at its peak, or less.
BUDGETS = (256 * MIB, 20 * GIB)
# About the most that a pattern makes, which keeps a run under a second.
ALLOCATIONS = 4000
# The share of a program's random choices that one mutation makes again.
MUTATION_RATE = 0.08


@dataclass(frozen=True)
class Recipe:
    """Written `seed-7+3+12:0,2`: seed 7, after mutations 3 and 12, with only its phases 0 and 2."""

    seed: int
    mutations: tuple[int, ...] = ()
    only: tuple[int, ...] | None = None

    @staticmethod
    def parse(name: str) -> "Recipe | None":
        match = re.fullmatch(r"seed-(\d+)((?:\+\d+)*)(?::(\d+(?:,\d+)*))?", name)
        if not match:
            return None
        only = tuple(map(int, match[3].split(","))) if match[3] else None
        return Recipe(int(match[1]), tuple(map(int, match[2].split("+")[1:])), only)

    def __str__(self) -> str:
        only = "" if self.only is None else ":" + ",".join(map(str, self.only))
        return "+".join(map(str, [f"seed-{self.seed}", *self.mutations])) + only


class _Draw:
    """The random choices for one part of a program. Each part has its own, so that a mutation
    which changes how many choices one part makes leaves the other parts as they were."""

    def __init__(self, recipe: Recipe, part: str) -> None:
        self._original = random.Random(f"{recipe.seed}/{part}")
        self._mutations = [random.Random(f"{recipe.seed}/{part}/{m}") for m in recipe.mutations]

    def fraction(self) -> float:
        value = self._original.random()
        for mutation in self._mutations:
            chance, other = mutation.random(), mutation.random()
            if chance < MUTATION_RATE:
                value = other
        return value

    def choice(self, options: Sequence[T]) -> T:
        return options[int(self.fraction() * len(options))]

    def integer(self, low: int, high: int) -> int:
        return self.choice(range(low, high + 1))

    def magnitude(self, low: float, high: float) -> int:
        """A whole number from `low` to `high` whose logarithm is uniform."""
        return max(1, round(low * math.pow(max(1, high / low), self.fraction())))

    def size(self, low: float, high: float) -> int:
        """Half of all sizes have few significant bits, as those of most models' tensors do."""
        size = self.magnitude(min(low, high), high)
        shift = max(0, size.bit_length() - self.choice((1, 2, 3, 64, 64, 64)))
        return size >> shift << shift

    def sizes(self, most: int, low: float, high: float) -> tuple[int, ...]:
        return tuple([self.size(low, high) for _ in range(most)][: self.integer(1, most)])

    def stream(self) -> int:
        return self.choice((0, 0, 0, 1, 2))


def _repeats(budget: int, sizes: tuple[int, ...], allocations: int = ALLOCATIONS) -> int:
    """How many times `sizes` can be allocated within the budget."""
    return max(1, min(budget // sum(sizes), allocations // len(sizes)))


def _load(draw: _Draw, budget: int, allocations: int = ALLOCATIONS) -> phases.Load:
    largest = draw.size(budget / 2000, budget / 8)
    layer = (largest, *draw.sizes(6, largest / draw.choice((4, 64, 4096)), largest))
    return phases.Load(layer, _repeats(budget, layer, allocations), draw.stream())


def _stage(draw: _Draw, budget: int) -> Phase:
    size = draw.size(budget / 1000, budget)
    return phases.Stage(size, _repeats(budget, (size,)), draw.stream())


def _sift(draw: _Draw, budget: int) -> Phase:
    largest = draw.size(16 * KIB, budget / 32)
    sizes = draw.sizes(3, largest / draw.choice((1, 4, 1000)), largest)
    count = _repeats(budget, sizes) * len(sizes)
    return phases.Sift(sizes, count, draw.magnitude(2, 64), draw.stream())


def _adapters(draw: _Draw, budget: int) -> Phase:
    base = draw.size(MIB, budget / 16)
    adapters = draw.sizes(3, base / 10_000, base / 4)
    return phases.Adapters(base, adapters, _repeats(budget, (base, *adapters)))


def _decode(draw: _Draw, budget: int) -> Phase:
    blocks, prompt = draw.magnitude(4, 64), draw.magnitude(8, 2048)
    tokens = draw.magnitude(32, ALLOCATIONS / blocks)
    most_per_token = budget / blocks / (prompt + tokens)
    per_token = draw.size(most_per_token / 8, most_per_token)
    return phases.Decode(blocks, per_token, prompt, tokens, draw.size(128 * KIB, 64 * MIB))


def _serve(draw: _Draw, budget: int) -> Phase:
    concurrent, longest = draw.magnitude(1, 64), draw.magnitude(256, 8192)
    per_token = budget / longest / 4
    state = draw.sizes(4, per_token / concurrent / 8, per_token / concurrent)
    scratch = draw.sizes(4, per_token / 64, per_token)
    requests = draw.magnitude(100, ALLOCATIONS / len(state + scratch))
    streams = draw.choice((1, 1, 2, 4))
    return phases.Serve(
        requests, concurrent, longest, state, scratch, streams, draw.integer(0, 9999)
    )


def _swap(draw: _Draw, budget: int) -> Phase:
    count, rounds = draw.integer(2, 4), draw.integer(2, 8)
    models = tuple(
        _load(draw, draw.magnitude(budget / 8, budget), ALLOCATIONS // count // rounds)
        for _ in range(count)
    )
    return phases.Swap(models, rounds, empty_cache=draw.fraction() < 0.7)


def _frames(draw: _Draw, budget: int) -> Phase:
    scratch = draw.sizes(8, budget / 500, budget / 8)
    history = draw.magnitude(1, 128)
    results = draw.sizes(5, budget / history / 1000, budget / history / 2)
    every = draw.choice((None, None, 1, 10))
    frames = draw.magnitude(20, 40 if every == 1 else ALLOCATIONS / (len(scratch) + 2))
    return phases.Frames(frames, scratch, results, history, draw.size(MIB, budget / 2), every)


# Those that leave survivors are listed twice: what they pin shows only in a few of their shapes.
_PATTERNS: tuple[Callable[[_Draw, int], Phase], ...] = (
    _load, _stage, _sift, _sift, _adapters, _adapters, _decode, _serve, _swap, _frames
)  # fmt: skip


def generate(recipe: Recipe) -> tuple[Phase, ...]:
    """Raises ValueError if `recipe.only` selects no program."""
    outline = _Draw(recipe, "outline")
    patterns, ends_large = outline.integer(1, 4), outline.fraction() < 0.7
    drawn: list[Phase] = []
    largest_budget = 0
    for number in range(patterns):
        draw = _Draw(recipe, str(number))
        evicts, one_in = draw.fraction() < 0.25, draw.magnitude(2, 64)
        empties_cache = draw.fraction() < 0.6
        budget = draw.magnitude(*BUDGETS)
        largest_budget = max(largest_budget, budget)
        drawn.append(draw.choice(_PATTERNS)(draw, budget))
        if evicts:
            drawn.append(phases.Evict(one_in))
        if empties_cache:
            drawn.append(phases.EmptyCache())
    if ends_large:  # The last block sets the peak, so it needs whatever the survivors pin.
        drawn.append(phases.Load((outline.size(largest_budget, 2 * largest_budget),)))
    return tuple(drawn) if recipe.only is None else _select(drawn, recipe.only)


def _select(drawn: Sequence[Phase], only: Sequence[int]) -> tuple[Phase, ...]:
    if any(number >= len(drawn) for number in only):
        raise ValueError(f"the phases are numbered 0 to {len(drawn) - 1}")
    chosen = tuple(drawn[number] for number in only)
    if all(isinstance(phase, phases.Evict | phases.EmptyCache) for phase in chosen):
        raise ValueError("none of the chosen phases allocates")
    return chosen
