"""Puts the arena's figures into PyTorch's memory statistics.

Carried inside the library. The C++ structure behind these dictionaries changes its layout between
releases, while their keys stay.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

# These mirror Figures in statistics.h.
_POOLS = ("all", "small_pool", "large_pool")
_STATS = (
    "allocation",
    "requested_bytes",
    "allocated_bytes",
    "active",
    "active_bytes",
    "reserved_bytes",
)
_POOL_STATS = tuple(product(_POOLS, _STATS))
_STAT = struct.Struct("4q")
# After the pools come two statistics of the arena's, and two counts in the room of a third.
_Figures = ctypes.c_int64 * (4 * (len(_POOL_STATS) + 3))

# PyTorch tells gpumem only when a pool's block comes and goes, and its rounded size. So for such
# blocks each of these has been counted as the statistic beside it.
_COUNTED_AS = {
    "requested_bytes": "allocated_bytes",
    "active": "allocation",
    "active_bytes": "allocated_bytes",
}

_read_figures = ctypes.PYFUNCTYPE(
    ctypes.c_bool, ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)(globals()["read_figures"])


def _corrections(stats: dict[str, Any]) -> list[tuple[str, str, str, int]]:
    """What to add to which figure, for the blocks that PyTorch's own allocator has served."""
    return [
        (name, pool, metric, stats[name][pool][metric] - stats[counted_as][pool][metric])
        for pool in _POOLS
        for name, counted_as in _COUNTED_AS.items()
        for metric in ("current", "allocated", "freed")
    ]


def _merge(stats: dict[str, Any], figures: Iterator[tuple[int, ...]]) -> None:
    """Programs ask in every step, so this is written for speed."""
    corrections = _corrections(stats) if any(stats["active"]["all"].values()) else ()
    for pool, name in _POOL_STATS:
        now, peak, rises, falls = next(figures)
        stats[name][pool] = {"current": now, "peak": peak, "allocated": rises, "freed": falls}
    for name, pool, metric, change in corrections:
        stat = stats[name][pool]
        stat[metric] += change
        stat["peak"] = max(stat["peak"], stat["current"])

    pages, stranded, (failures, retries, _, _) = figures
    for name, (now, peak, rises, falls) in (("segment", pages), ("inactive_split_bytes", stranded)):
        for stat in (stats[name]["all"], stats[name]["large_pool"]):
            stat["current"] += now
            stat["peak"] += peak
            stat["allocated"] += rises
            stat["freed"] += falls
    stats["num_ooms"] += failures
    stats["num_alloc_retries"] += retries
    # PyTorch has counted each empty_cache() already.
    stats["num_sync_all_streams"] += retries
    _, _, created, released = pages
    stats["num_device_alloc"] += created
    stats["num_device_free"] += released


def _with_arena(native: Callable[[int], Any]) -> Callable[[int], Any]:
    @functools.wraps(native)
    def memory_stats(device: int) -> object:
        stats = native(device)
        reserved = stats["reserved_bytes"]
        figures = _Figures()
        if _read_figures(
            device, reserved["all"]["current"], reserved["small_pool"]["current"], figures
        ):
            _merge(stats, _STAT.iter_unpack(figures))
        return stats

    return memory_stats


def _install() -> None:
    core = sys.modules.get("torch._C")
    if core is None:
        return
    for name in ("_cuda_memoryStats", "_accelerator_getDeviceStats"):
        if hasattr(core, name):
            setattr(core, name, _with_arena(getattr(core, name)))


_install()
