"""Puts the arena's ranges, blocks and history into PyTorch's memory snapshots.

Carried inside the library. A run of mapped addresses appears as an expandable segment. Its pages
belong to no stream, so it is listed under stream 0; the trace has each block's own.
"""

import ctypes
import functools
import heapq
import struct
import sys
from collections.abc import Callable
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

_Record = dict[str, Any]
_Row = tuple[int, ...]

# These mirror snapshots.cc, and Action in history.h.
_RANGE, _LIVE_BLOCK = -1, -2
_ACTIONS = (
    "alloc",
    "free_requested",
    "free_completed",
    "segment_map",
    "segment_unmap",
    "oom",
    "annotate",
)
_ROW = struct.Struct("qQqqqqQq")
_ALIGNMENT = 512
_LARGEST_SMALL_BLOCK = 1 << 20


class _View(ctypes.Structure):
    _fields_: ClassVar = [
        ("rows", ctypes.POINTER(ctypes.c_char)),
        ("row_count", ctypes.c_size_t),
        ("frames", ctypes.POINTER(ctypes.py_object)),
        ("frame_count", ctypes.c_size_t),
        ("labels", ctypes.POINTER(ctypes.c_char_p)),
        ("label_count", ctypes.c_size_t),
        ("max_entries", ctypes.c_size_t),
    ]


def _bound(name: str, *types: Any) -> Callable[..., Any]:  # noqa: ANN401
    return ctypes.PYFUNCTYPE(*types)(globals()[name])


_list_device = _bound("list_device", ctypes.POINTER(_View), ctypes.c_int, ctypes.c_bool)
_list_traceback = _bound("list_traceback", ctypes.POINTER(_View), ctypes.c_void_p)
_close = _bound("close_listing", None, ctypes.POINTER(_View))
_annotate = _bound("record_annotation", ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p)


class _Listing(NamedTuple):
    rows: list[_Row]
    frames: dict[int, list[_Record]]
    labels: dict[int, str]
    max_entries: int


def _read(pointer: Any) -> _Listing:  # noqa: ANN401
    """Copies a listing out of the library, and closes it."""
    try:
        view = pointer.contents
        labels = view.labels[: view.label_count]
        return _Listing(
            list(_ROW.iter_unpack(view.rows[: view.row_count * _ROW.size])),
            dict(enumerate(view.frames[: view.frame_count])),
            dict(enumerate(label.decode(errors="replace") for label in labels)),
            view.max_entries,
        )
    finally:
        _close(pointer)


def _hole(start: int, end: int) -> _Record:
    return {
        "address": start,
        "size": end - start,
        "requested_size": 0,
        "state": "inactive",
        "frames": [],
    }


def _segment(device: int, mapped: _Row, rows: list[_Row], listing: _Listing) -> _Record:
    """`rows` are the blocks in the range `mapped`, by address."""
    start, end = mapped[1], mapped[1] + mapped[2]
    blocks = []
    covered = start
    active = allocated = requested = largest = 0
    for row in rows:
        kind, address, size, frames = row[:4]
        if address > covered:
            blocks.append(_hole(covered, address))
        footprint = size + -size % _ALIGNMENT
        covered = address + footprint
        active += footprint
        if kind == _LIVE_BLOCK:
            allocated += footprint
            requested += size
            largest = max(largest, footprint)
        blocks.append(
            {
                "address": address,
                "size": footprint,
                "requested_size": size,
                "state": "active_allocated" if kind == _LIVE_BLOCK else "active_pending_free",
                "frames": listing.frames.get(frames, []),
            }
        )
    if covered < end:
        blocks.append(_hole(covered, end))
    return {
        "device": device,
        "address": start,
        "total_size": end - start,
        "allocated_size": allocated,
        "active_size": active,
        "requested_size": requested,
        "stream": 0,
        "segment_type": "small" if 0 < largest <= _LARGEST_SMALL_BLOCK else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": True,
        "frames": [],
        "blocks": blocks,
    }


def _segments(device: int, listing: _Listing) -> list[_Record]:
    ranges: list[tuple[_Row, list[_Row]]] = []
    for row in listing.rows:
        if row[0] == _RANGE:
            ranges.append((row, []))
        elif row[0] < 0:
            ranges[-1][1].append(row)
    return [
        _segment(device, mapped, sorted(rows, key=itemgetter(1)), listing)
        for mapped, rows in ranges
    ]


def _trace(listing: _Listing) -> list[_Record]:
    entries = []
    for kind, address, size, frames, metadata, context, stream, microseconds in listing.rows:
        if kind < 0:
            continue
        entry = {
            "action": _ACTIONS[kind],
            "device_free" if _ACTIONS[kind] == "oom" else "addr": address,
            "size": size,
            "stream": stream,
            "time_us": microseconds,
            "compile_context": listing.labels.get(context, "N/A"),
            "user_metadata": listing.labels.get(metadata, ""),
            "pool_id": (0, 0),
        }
        if frames in listing.frames:
            entry["frames"] = listing.frames[frames]
        entries.append(entry)
    return entries


def _is_limited_to_a_pool() -> bool:
    """In 2.6 and 2.7, a snapshot is of the thread's active pool, if it has one."""
    cuda = sys.modules["torch.cuda"]
    return (
        hasattr(cuda, "MemPoolContext")
        and hasattr(cuda.MemPool, "snapshot")
        and cuda.MemPoolContext.active_pool() is not None
    )


def _with_arena(native: Callable[..., _Record], device_count: int) -> Callable[..., _Record]:
    @functools.wraps(native)
    def memory_snapshot(*arguments: tuple[int, ...] | None) -> _Record:
        # Later releases take a pool's id, and then whether to include the trace.
        request = (arguments[0] if arguments else None) or (0, 0)
        snapshot = native(*arguments)
        if tuple(request[:2]) != (0, 0) or _is_limited_to_a_pool():
            return snapshot
        traces = snapshot["device_traces"]
        for device in range(device_count):
            pointer = _list_device(device, all(request[2:]))
            if not pointer:
                continue
            listing = _read(pointer)
            snapshot["segments"] += _segments(device, listing)
            if (entries := _trace(listing)) and device < len(traces):
                merged = heapq.merge(traces[device], entries, key=lambda entry: entry["time_us"])
                traces[device] = list(merged)[-listing.max_entries :]
        return snapshot

    return memory_snapshot


def _with_arena_tracebacks(native: Callable[[int], object]) -> Callable[[int], object]:
    @functools.wraps(native)
    def allocation_traceback(address: int) -> object:
        pointer = _list_traceback(address)
        return _read(pointer).frames.get(0) if pointer else native(address)

    return allocation_traceback


def _with_arena_annotations(native: Callable[[int, str], None]) -> Callable[[int, str], None]:
    @functools.wraps(native)
    def annotate_memory(address: int, text: str) -> None:
        if not (isinstance(text, str) and _annotate(address, text.encode())):
            native(address, text)

    return annotate_memory


def _install() -> None:
    core = sys.modules.get("torch._C")
    if core is None:
        return
    wrappers: dict[str, Callable[[Any], object]] = {
        "_cuda_memorySnapshot": lambda native: _with_arena(native, core._cuda_getDeviceCount()),
        "_cuda_allocationTraceback": _with_arena_tracebacks,
        "_cuda_annotateMemory": _with_arena_annotations,
    }
    for name, wrap in wrappers.items():
        if hasattr(core, name):
            setattr(core, name, wrap(getattr(core, name)))


_install()
