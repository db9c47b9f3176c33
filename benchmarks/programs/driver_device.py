"""Makes a program's requests with cuMemAlloc and cuMemFree, as a plain CUDA program does."""

import ctypes
from collections.abc import Callable

from benchmarks.programs.program import Block, Device

CUDA_ERROR_OUT_OF_MEMORY = 2


def _check(result: int) -> None:
    if result == CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if result != 0:
        raise RuntimeError(f"a driver call failed with CUDA error {result}")


class _Allocation:
    def __init__(self, cuda: ctypes.CDLL, pointer: ctypes.c_uint64) -> None:
        self._cuda, self._pointer = cuda, pointer

    def __del__(self) -> None:
        _check(self._cuda.cuMemFree_v2(self._pointer))


class DriverDevice(Device):
    def __init__(self, after_empty_cache: Callable[[], None] = lambda: None) -> None:
        super().__init__(after_empty_cache)
        self._cuda = ctypes.CDLL("libcuda.so.1")

    def start(self) -> None:
        context = ctypes.c_void_p()
        _check(self._cuda.cuInit(0))
        _check(self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
        _check(self._cuda.cuCtxSetCurrent(context))

    def allocate(self, size: int, stream: int = 0) -> Block:
        pointer = ctypes.c_uint64()
        _check(self._cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)))
        return _Allocation(self._cuda, pointer)

    def release_cached_memory(self) -> None:
        """The driver has no cache."""
