"""Patterns of allocation that programs are made of. Sizes are in bytes.

The named programs give them fixed parameters, and the generator draws theirs at random.
"""

import collections
import random
from dataclasses import dataclass
from typing import Protocol

from benchmarks.programs.program import Block, Device


class Phase(Protocol):
    def run(self, gpu: Device, kept: list[Block]) -> None:
        """`kept` holds the blocks that outlive their phase."""


@dataclass(frozen=True)
class Phases:
    """The body of a program that runs these in turn."""

    phases: tuple[Phase, ...]

    def __call__(self, gpu: Device) -> None:
        gpu.start()
        kept: list[Block] = []
        for phase in self.phases:
            phase.run(gpu, kept)


@dataclass(frozen=True)
class Load:
    """A model's weights, which stay."""

    layer: tuple[int, ...]
    layers: int = 1
    stream: int = 0

    def run(self, gpu: Device, kept: list[Block]) -> None:
        kept += [gpu.allocate(size, self.stream) for size in self.layer * self.layers]


@dataclass(frozen=True)
class Stage:
    """Blocks that are all freed together, such as a checkpoint's on its way to a model."""

    size: int
    count: int
    stream: int = 0

    def run(self, gpu: Device, kept: list[Block]) -> None:
        staged = [gpu.allocate(self.size, self.stream) for _ in range(self.count)]
        del staged


@dataclass(frozen=True)
class Sift:
    """Makes `count` candidates, then keeps one in `one_in`."""

    sizes: tuple[int, ...]
    count: int
    one_in: int
    stream: int = 0

    def run(self, gpu: Device, kept: list[Block]) -> None:
        sizes = (self.sizes[i % len(self.sizes)] for i in range(self.count))
        kept += [gpu.allocate(size, self.stream) for size in sizes][:: self.one_in]


@dataclass(frozen=True)
class Adapters:
    """Each layer has a base block and adapters. The bases are dropped, and the adapters stay."""

    base: int
    adapters: tuple[int, ...]
    layers: int

    def run(self, gpu: Device, kept: list[Block]) -> None:
        bases = []
        for _ in range(self.layers):
            bases.append(gpu.allocate(self.base))
            kept += [gpu.allocate(size) for size in self.adapters]


@dataclass(frozen=True)
class Decode:
    """A KV cache whose blocks are each replaced by a longer one for every token, as by `cat`."""

    blocks: int
    per_token: int
    prompt: int
    tokens: int
    logits: int

    def run(self, gpu: Device, kept: list[Block]) -> None:
        cache = [gpu.allocate(self.prompt * self.per_token) for _ in range(self.blocks)]
        for length in range(self.prompt + 1, self.prompt + self.tokens + 1):
            for i in range(self.blocks):
                cache[i] = gpu.allocate(length * self.per_token)
            _logits = gpu.allocate(self.logits)


@dataclass(frozen=True)
class Serve:
    """Requests of random lengths, spread over streams. Each has scratch space while its prompt is
    read, and state until it ends. When `concurrent` are open, a random one ends."""

    requests: int
    concurrent: int
    longest: int  # In tokens.
    state_per_token: tuple[int, ...]
    scratch_per_token: tuple[int, ...]
    streams: int = 1
    seed: int = 0

    def run(self, gpu: Device, kept: list[Block]) -> None:
        rng = random.Random(self.seed)
        states: list[list[Block]] = []
        for request in range(self.requests):
            if len(states) == self.concurrent:
                del states[rng.randrange(len(states))]
            length = round(self.longest ** rng.uniform(0.4, 1))
            stream = request % self.streams
            scratch = [gpu.allocate(length * size, stream) for size in self.scratch_per_token]
            states.append([gpu.allocate(length * size, stream) for size in self.state_per_token])
            del scratch


@dataclass(frozen=True)
class Swap:
    """Models take turns on the GPU, as in a pipeline that offloads to the host."""

    models: tuple[Load, ...]
    rounds: int
    empty_cache: bool = True

    def run(self, gpu: Device, kept: list[Block]) -> None:
        for model in self.models * self.rounds:
            model.run(gpu, kept=[])
            if self.empty_cache:
                gpu.empty_cache()


@dataclass(frozen=True)
class Frames:
    """A loop whose passes each need two rounds of scratch space, and leave a result. The latest
    `history` results are kept."""

    frames: int
    scratch: tuple[int, ...]
    results: tuple[int, ...]  # Their sizes, in turn.
    history: int
    later_scratch: int
    empty_cache_every: int | None = None

    def run(self, gpu: Device, kept: list[Block]) -> None:
        history: collections.deque[Block] = collections.deque(maxlen=self.history)
        for frame in range(self.frames):
            scratch = [gpu.allocate(size) for size in self.scratch]
            history.append(gpu.allocate(self.results[frame % len(self.results)]))
            del scratch
            gpu.allocate(self.later_scratch)
            if self.empty_cache_every and (frame + 1) % self.empty_cache_every == 0:
                gpu.empty_cache()


@dataclass(frozen=True)
class Evict:
    """Of all that earlier phases kept, only one block in `one_in` stays."""

    one_in: int

    def run(self, gpu: Device, kept: list[Block]) -> None:
        kept[:] = kept[:: self.one_in]


@dataclass(frozen=True)
class EmptyCache:
    def run(self, gpu: Device, kept: list[Block]) -> None:
        gpu.empty_cache()
