"""One run of a workload or program on a fresh simulated GPU: what to run, and what came of it."""

import enum
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpusim import Counts
from benchmarks.programs import Program, find_program
from benchmarks.units import GIB
from benchmarks.workloads import WORKLOADS, Framework, Size, Workload


@dataclass(frozen=True)
class Plugin:
    """The arguments of torch.cuda.memory.CUDAPluggableAllocator."""

    library: Path
    allocate: str
    free: str


@dataclass(frozen=True)
class Allocator:
    name: str
    gpumem_mode: str = "off"
    expandable_segments: bool = False
    environment: tuple[tuple[str, str], ...] = ()
    plugin: Plugin | None = None


DEFAULT = Allocator("default")
EXPANDABLE = Allocator("expandable", expandable_segments=True)
GPUMEM = Allocator("gpumem", gpumem_mode="replace")
_NO_PREALLOCATION = ("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
GROWING = Allocator("growing", environment=(_NO_PREALLOCATION,))
ALLOCATORS = {allocator.name: allocator for allocator in (DEFAULT, EXPANDABLE, GROWING, GPUMEM)}
ALLOCATORS_OF = {
    Framework.PYTORCH: (DEFAULT, EXPANDABLE, GPUMEM),
    Framework.JAX: (DEFAULT, GROWING, GPUMEM),
    Framework.CUDA: (DEFAULT, GPUMEM),
}
# Those that count live bytes as requested. XLA's usual one counts the chunks that it hands out.
BASELINE_OF = {
    Framework.PYTORCH: DEFAULT,
    Framework.JAX: Allocator(
        "cuda_async", environment=(("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"), _NO_PREALLOCATION)
    ),
}


class Gpu(enum.Enum):
    """How far the device lags behind the host. A real one is somewhere between."""

    IDLE = "idle"  # Work ends as it is issued.
    BUSY = "busy"  # Work ends only when the host waits for it, and is checked.
    STALLING = "stalling"  # The same, and cuMemSetAccess and cuMemUnmap wait for it.


@dataclass(frozen=True)
class Run:
    workload: str  # Or a program, which takes only the allocator, the card and the GPU from here.
    allocator: Allocator
    size: Size = Size.FULL
    steps: int | None = None  # The workload's own number if None. 0 only starts the allocator.
    seed: int = 0
    card_bytes: int = 80 * GIB  # The context takes none of it.
    gpu: Gpu = Gpu.IDLE
    check_operators: bool = False

    @property
    def job(self) -> Workload | Program:
        return WORKLOADS.get(self.workload) or find_program(self.workload)


@dataclass(frozen=True)
class Outcome:
    # Index 0 is from before CUDA started; index N is from the end of step N.
    counts: list[Counts]
    final: Counts  # Includes a step that ran out of memory.
    finished: bool  # False if it ran out of memory.
    peak_live_bytes: int | None  # Requested, as the framework reports it. It cannot for a plugin.
    held_after_empty_cache: tuple[int, ...] = ()  # Bytes, at each call. Only programs note them.
    log: str = ""
