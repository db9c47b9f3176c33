"""Makes a program's requests as PyTorch tensors."""

from collections import defaultdict
from collections.abc import Callable

import torch

from benchmarks.programs.program import Block, Device


class PytorchDevice(Device):
    out_of_memory_error = torch.OutOfMemoryError

    def __init__(self, after_empty_cache: Callable[[], None] = lambda: None) -> None:
        super().__init__(after_empty_cache)
        self._side_streams: dict[int, torch.cuda.Stream] = defaultdict(torch.cuda.Stream)

    def start(self) -> None:
        torch.cuda.init()

    def allocate(self, size: int, stream: int = 0) -> Block:
        if stream != 0:
            with torch.cuda.stream(self._side_streams[stream]):
                return self.allocate(size)
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    def peak_live_bytes(self) -> int:
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"])
