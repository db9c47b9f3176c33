"""The simulated driver's own functions (simulator/driver/extensions.cc), for a simulated job."""

import ctypes
import functools
import json
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass


@dataclass(frozen=True)
class Counts:
    """What `gpumem simulate --stats` would write now. Bytes are those of the first device."""

    peak_bytes: int
    calls: dict[str, int]
    driver_microseconds: float
    stalls: int
    violations: int


class Access(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("size", c_uint64), ("writes", c_uint64))


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL(None)
    if not hasattr(driver, "gpusimStats"):
        raise RuntimeError("this process is not running under `gpumem simulate`")
    driver.gpusimStats.argtypes = (c_char_p, c_size_t)
    driver.gpusimWorkMark.restype = c_uint64
    driver.gpusimLaunch.argtypes = (c_int, c_void_p)
    driver.gpusimReportOperator.argtypes = (c_char_p, c_uint64, c_int, c_void_p, c_void_p, c_size_t)
    return driver


def _check(result: int, action: str) -> None:
    if result != 0:
        raise RuntimeError(f"the simulator refused {action}, with error {result}")


def counts() -> Counts:
    text = ctypes.create_string_buffer(1 << 17)
    _check(_driver().gpusimStats(text, len(text)), "to give its counts")
    stats = json.loads(text.value)
    return Counts(
        peak_bytes=stats["devices"][0]["peak_bytes"],
        calls=stats["calls"],
        driver_microseconds=stats["driver_microseconds"],
        stalls=stats["stalls"],
        violations=stats["violations"],
    )


def held_bytes() -> int:
    """What all processes hold on the first device now, as nvidia-smi would show it."""
    nvml, device, memory = ctypes.CDLL("libnvidia-ml.so.1"), c_void_p(), (c_uint64 * 3)()
    _check(nvml.nvmlInit_v2(), "to start NVML")
    _check(nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)), "to find the device")
    _check(nvml.nvmlDeviceGetMemoryInfo(device, memory), "to give the device's memory")
    _total, _free, used = memory
    return int(used)


def work_mark() -> int:
    """Rises with each operation that --strict holds back."""
    return int(_driver().gpusimWorkMark())


def launch(device: int, stream: int) -> None:
    _check(_driver().gpusimLaunch(device, stream), "a launch")


def report_operator(
    name: str, mark: int, device: int, stream: int, accesses: Sequence[Access]
) -> None:
    """Tells what the operator that began at `mark`, and has just returned, touched."""
    array = (Access * len(accesses))(*accesses)
    result = _driver().gpusimReportOperator(name.encode(), mark, device, stream, array, len(array))
    _check(result, f"the accesses of {name}")
