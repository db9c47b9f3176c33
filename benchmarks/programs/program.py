"""What every program has in common."""

import abc
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from benchmarks.workloads.workload import Framework

# GPU memory that is freed when the last reference to it goes, as a tensor's is.
Block: TypeAlias = object


class Device(abc.ABC):
    """Where a program's requests go: to PyTorch, to the driver, or into a trace."""

    out_of_memory_error: type[Exception] = MemoryError

    def __init__(self, after_empty_cache: Callable[[], None] = lambda: None) -> None:
        self._after_empty_cache = after_empty_cache

    @abc.abstractmethod
    def start(self) -> None:
        """Starts CUDA. Until then the program may fork."""

    @abc.abstractmethod
    def allocate(self, size: int, stream: int = 0) -> Block:
        """`stream` is 0 for the default stream, or the number of a side stream."""

    @abc.abstractmethod
    def release_cached_memory(self) -> None: ...

    def empty_cache(self) -> None:
        self.release_cached_memory()
        self._after_empty_cache()

    def peak_live_bytes(self) -> int | None:
        """As requested. None if nothing counts them."""
        return None


Body: TypeAlias = Callable[[Device], None]

_DEVICES = {
    Framework.PYTORCH: "benchmarks.programs.pytorch_device:PytorchDevice",
    Framework.CUDA: "benchmarks.programs.driver_device:DriverDevice",
}


@dataclass(frozen=True)
class Program:
    name: str
    description: str
    # A body that makes every request through its Device, and so can be written as a trace; or
    # the `module:function` of one that calls PyTorch itself.
    body: Body | str
    framework: Framework = Framework.PYTORCH

    def load(self) -> tuple[type[Device], Body]:
        """Imports the framework, without starting CUDA."""
        body = pkgutil.resolve_name(self.body) if isinstance(self.body, str) else self.body
        return pkgutil.resolve_name(_DEVICES[self.framework]), body
