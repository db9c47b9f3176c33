"""Draws programs at random. A seed gives the same program on every machine."""

import math
import random
from collections.abc import Callable

from benchmarks.programs import phases
from benchmarks.programs.phases import Phase
from benchmarks.units import GIB, KIB, MIB

# A phase has at most about twice its budget live, so a program fits a card of 80 GiB.
BUDGETS = (128 * MIB, 8 * GIB)
# About the most that a phase makes, which keeps a run under a second.
ALLOCATIONS = 4000


class _Draw(random.Random):
    def magnitude(self, low: float, high: float) -> int:
        """A whole number from `low` to `high` whose logarithm is uniform."""
        return max(1, round(math.exp(self.uniform(math.log(low), math.log(max(low, high))))))

    def size(self, low: float, high: float) -> int:
        """Half of all sizes have few significant bits, as those of most models' tensors do."""
        size = self.magnitude(min(low, high), high)
        shift = max(0, size.bit_length() - self.randint(1, 3)) if self.random() < 0.5 else 0
        return size >> shift << shift

    def sizes(self, most: int, low: float, high: float) -> tuple[int, ...]:
        return tuple(self.size(low, high) for _ in range(self.randint(1, most)))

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
        requests, concurrent, longest, state, scratch, streams, draw.getrandbits(16)
    )


def _swap(draw: _Draw, budget: int) -> Phase:
    count, rounds = draw.randint(2, 4), draw.randint(2, 8)
    models = tuple(
        _load(draw, draw.magnitude(budget / 8, budget), ALLOCATIONS // count // rounds)
        for _ in range(count)
    )
    return phases.Swap(models, rounds, empty_cache=draw.random() < 0.7)


def _frames(draw: _Draw, budget: int) -> Phase:
    scratch = draw.sizes(8, budget / 500, budget / 8)
    history = draw.magnitude(1, 128)
    results = draw.sizes(5, budget / history / 1000, budget / history / 2)
    every = draw.choice((None, None, 1, 10))
    frames = draw.magnitude(20, 40 if every == 1 else ALLOCATIONS / (len(scratch) + 2))
    return phases.Frames(frames, scratch, results, history, draw.size(MIB, budget / 2), every)


_PATTERNS: tuple[Callable[[_Draw, int], Phase], ...] = (
    _load, _stage, _sift, _adapters, _decode, _serve, _swap, _frames
)  # fmt: skip


def generate(seed: int) -> tuple[Phase, ...]:
    draw = _Draw(seed)
    drawn: list[Phase] = []
    for _ in range(draw.randint(1, 4)):
        drawn.append(draw.choice(_PATTERNS)(draw, draw.magnitude(*BUDGETS)))
        if draw.random() < 0.2:
            drawn.append(phases.Evict(draw.magnitude(2, 32)))
        if draw.random() < 0.5:
            drawn.append(phases.EmptyCache())
    if draw.random() < 0.5:  # One last large block, which needs what the survivors pin.
        drawn.append(phases.Load((draw.size(GIB, 16 * GIB),)))
    return tuple(drawn)
