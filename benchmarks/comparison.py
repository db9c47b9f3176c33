"""Compares gpumem with the stock allocators on one program, by counts alone.

with Launcher() as launcher:
    [result.met for result in compare(launcher, "decode")]
"""

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.launcher import Launcher, RunError
from benchmarks.programs import find_program
from benchmarks.runs import ALLOCATORS_OF, DEFAULT, EXPANDABLE, GPUMEM, Allocator, Outcome, Run
from benchmarks.units import GIB, MIB

# A run that does not fit the first is measured on the second.
ROOMY_CARDS = (80 * GIB, 4096 * GIB)
# The smallest card is found to within this share of its size.
CARD_PRECISION = 0.002
PAGE = 2 * MIB


class Measure(enum.Enum):
    FIT = "fit"
    HELD = "held"
    DRIVER = "driver"


@dataclass(frozen=True)
class Result:
    program: str
    measure: Measure
    # By allocator's name: MiB, or milliseconds for DRIVER.
    figures: dict[str, float]
    limit: float  # The most that gpumem's figure may be.

    @property
    def met(self) -> bool:
        return self.figures[GPUMEM.name] <= self.limit

    @property
    def ratio(self) -> float:
        """gpumem's figure over its limit."""
        return self.figures[GPUMEM.name] / self.limit if self.limit else math.inf


def held_limit_mib(default_mib: float) -> float:
    return 1.05 * default_mib + 64


def driver_limit_ms(expandable_ms: float) -> float:
    return 1.5 * expandable_ms + 100


def smallest_card(peak_on: Callable[[int], int | None], too_small: int, enough: int) -> int:
    """A card that fits, within CARD_PRECISION of one that does not. `peak_on` gives the peak held
    on a card, or None if the program does not fit it."""
    # Many programs need all of their peak, and one run then shows it.
    card = enough - max(PAGE, int(enough * CARD_PRECISION) // PAGE * PAGE)
    while too_small < card < enough:
        if (peak := peak_on(card)) is None:
            too_small = card
        else:
            enough = peak
        if enough - too_small <= enough * CARD_PRECISION:
            break
        card = (too_small + enough) // 2 // PAGE * PAGE
    return enough


class _Comparison:
    def __init__(self, launcher: Launcher, program: str) -> None:
        self._launcher, self._program = launcher, program
        self._allocators = ALLOCATORS_OF[find_program(program).framework]

    def _on_card(self, allocator: Allocator, card_bytes: int) -> Outcome:
        return self._launcher.launch(Run(self._program, allocator, card_bytes=card_bytes))

    def _roomy(self, allocator: Allocator) -> Outcome:
        for card_bytes in ROOMY_CARDS:
            if (outcome := self._on_card(allocator, card_bytes)).finished:
                return outcome
        raise RunError(f"{self._program} under {allocator.name} ran out of memory on every card")

    def _smallest_card(self, allocator: Allocator, too_small: int) -> int:
        def peak_on(card_bytes: int) -> int | None:
            outcome = self._on_card(allocator, card_bytes)
            return outcome.final.peak_bytes if outcome.finished else None

        return smallest_card(peak_on, too_small, self._roomy(allocator).final.peak_bytes)

    def fit(self) -> Result:
        """gpumem's figure is its peak on the card that the default allocator just needs or, if
        it does not fit that, the smallest card that it does fit."""
        live = self._roomy(DEFAULT).peak_live_bytes or 0
        card = self._smallest_card(DEFAULT, too_small=live - 1)
        tight = self._on_card(GPUMEM, card)
        if tight.finished:
            ours = tight.final.peak_bytes
        else:
            ours = max(self._smallest_card(GPUMEM, too_small=card), card + PAGE)
        figures = {DEFAULT.name: card / MIB, GPUMEM.name: ours / MIB}
        return Result(self._program, Measure.FIT, figures, limit=card / MIB)

    def held(self) -> Result | None:
        """After the `empty_cache` at which gpumem is furthest behind; None if there is none."""
        names = [allocator.name for allocator in self._allocators]
        series = [self._roomy(allocator).held_after_empty_cache for allocator in self._allocators]
        results = []
        for held in zip(*series, strict=True):
            figures = {name: size / MIB for name, size in zip(names, held, strict=True)}
            limit = held_limit_mib(figures[DEFAULT.name])
            results.append(Result(self._program, Measure.HELD, figures, limit))
        return max(results, key=lambda result: result.ratio, default=None)

    def driver(self) -> Result:
        """Plain CUDA has no expandable segments, and must cost no more than the plain driver."""
        figures = {
            allocator.name: self._roomy(allocator).final.driver_microseconds / 1000
            for allocator in self._allocators
        }
        if EXPANDABLE in self._allocators:
            limit = driver_limit_ms(figures[EXPANDABLE.name])
        else:
            limit = figures[DEFAULT.name]
        return Result(self._program, Measure.DRIVER, figures, limit)


def compare(
    launcher: Launcher, program: str, measures: Iterable[Measure] = Measure
) -> list[Result]:
    """The results of those measures that apply to the program."""
    comparison = _Comparison(launcher, program)
    take: dict[Measure, Callable[[], Result | None]] = {
        Measure.FIT: comparison.fit,
        Measure.HELD: comparison.held,
        Measure.DRIVER: comparison.driver,
    }
    return [result for measure in measures if (result := take[measure]())]
