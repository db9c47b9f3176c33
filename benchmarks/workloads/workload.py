"""What every workload has in common."""

import enum
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


class Framework(enum.Enum):
    PYTORCH = "pytorch"
    JAX = "jax"
    CUDA = "cuda"  # The driver's API alone.


class Kind(enum.Enum):
    REPEATING = "repeating"
    VARYING = "varying"
    SEVERAL_STREAMS = "several streams"


class Size(enum.Enum):
    FULL = "full"  # For a card of 80 GiB.
    SMALL = "small"  # The same code, at a size for tests.

    def pick(self, full: T, small: T) -> T:
        return full if self is Size.FULL else small


# Trains for ever, and yields at the end of each step. Its locals stay bound meanwhile, as a
# script's do. Computed values are meaningless on the simulator, so whatever decides a shape or a
# branch must come from the generator of random numbers that it is given.
Loop = Callable[[Size, random.Random], Iterator[None]]


@dataclass(frozen=True)
class Workload:
    name: str
    framework: Framework
    kind: Kind
    steps: int
    description: str
    load: Callable[[], Loop]  # Imports the framework, which a listing should not wait for.

    def run(self, size: Size = Size.FULL, steps: int | None = None, seed: int = 0) -> Iterator[int]:
        """Trains, and yields each step's number, from 1, when that step has been issued."""
        loop = self.load()(size, random.Random(seed))
        for step, _ in enumerate(itertools.islice(loop, steps or self.steps), start=1):
            yield step
