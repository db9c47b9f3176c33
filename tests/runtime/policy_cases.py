"""Programs for test_policies.py. Each prints what it saw, in MiB where it is memory."""

import ctypes
import os
import time
from ctypes import byref, c_uint64
from multiprocessing import Pipe
from pathlib import Path

import gpumem
from cuda_calls import (
    MIB,
    call,
    create,
    fill,
    finish,
    free_bytes,
    make,
    properties,
    reserve,
    result,
    start,
)
from support import forks

OUT_OF_MEMORY = 2


def taken():
    """Of the card, by all processes, as the simulator counts it."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    card, memory = ctypes.c_void_p(), (c_uint64 * 3)()
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(card)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo(card, memory) == 0
    return memory[2] // MIB


def threads():
    return [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]


def take(mib):
    block = make("cuMemAllocAsync", mib * MIB, 0)
    fill(block, 0)
    return block


def fits(mib):
    return result("cuMemAllocAsync", byref(c_uint64()), mib * MIB, 0) != OUT_OF_MEMORY


def use(mib):
    call("cuMemFreeAsync", take(mib), 0)


def empty_cache():
    call("cuMemPoolTrimTo", make("cuDeviceGetDefaultMemPool", 0), 0)


def wait_until(condition):
    """The deadline only ends a failing test; a loaded machine can delay any thread."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


class Neighbour:
    """Another process on the card, which calls functions of this file. Make it before cuInit."""

    def __init__(self, **settings):
        self._pipe, theirs = Pipe()
        if os.fork() == 0:
            self._pipe.close()
            try:
                os.environ.update(settings, GPUMEM_LOG_LEVEL="quiet", GPUMEM_REPORT="")
                while True:
                    function, *arguments = theirs.recv()
                    theirs.send(function(*arguments))
            finally:
                os._exit(0)
        theirs.close()

    def __call__(self, function, *arguments):
        self._pipe.send((function, *arguments))
        return self._pipe.recv()

    def end(self):
        self._pipe.close()
        os.wait()


def life():
    """Warm-up needs 6 GiB, and later steps 3."""
    start()
    take(1024)
    seen = {"first use": taken()}
    for step, mib in enumerate([5120, 2048, 2048, 2048], start=1):
        use(mib)
        call("cuCtxSynchronize")
        gpumem.step()
        seen[f"step {step}"] = taken()
    empty_cache()
    seen["empty_cache"] = taken()
    gpumem.release()
    finish(seen | {"release": taken(), "has thread": "gpumem" in threads()})


def neighbour_arrives_between_steps():
    neighbour = Neighbour(GPUMEM_POLICY="grow")
    start()
    for _ in range(3):
        use(5120)
        gpumem.step()
        empty_cache()
    neighbour(start)
    finish({"neighbour": neighbour(fits, 5120), "next step": fits(5120)})
    neighbour.end()


def floor_is_lent():
    def after_a_step():
        use(5120)
        gpumem.step()
        return taken()

    start()
    held = [after_a_step() for _ in range(4)][-1:]
    call("cuMemRelease", create(7168 * MIB))
    held.append(after_a_step())
    gpumem.release()
    finish([*held, after_a_step()])


def try_turn():
    block = c_uint64()
    if result("cuMemAllocAsync", byref(block), 6144 * MIB, 0) == OUT_OF_MEMORY:
        return False
    fill(block.value, 0)
    call("cuMemFreeAsync", block.value, 0)
    return True


def take_turns():
    """Two processes need 6 GiB each, and neither has steps."""
    neighbour = Neighbour()
    start()
    neighbour(start)
    turns = []
    for turn in (try_turn, lambda: neighbour(try_turn), try_turn):
        if os.environ["GPUMEM_POLICY"] == "release-idle":
            wait_until(lambda: taken() == 0)
        turns.append(turn())
    neighbour.end()
    finish(turns)


def fork_beside_the_thread():
    start()
    use(64)
    if os.fork() == 0:
        raise SystemExit(7)  # With exit handlers, one of which must not wait for that thread.
    finish(os.waitstatus_to_exitcode(os.wait()[1]))


def headroom():
    start()
    live = take(8000)
    seen = {"live": taken()}
    call("cuMemFreeAsync", live, 0)
    wait_until(lambda: taken() <= 7168)
    finish(seen | {"idle": taken()})


def memory_info():
    total = c_uint64()
    free = make("cuMemGetInfo_v2", byref(total))
    assert make("cuDeviceTotalMem_v2", 0) == total.value
    return [free // MIB, total.value // MIB]


def limit():
    start()
    seen = {"at first": memory_info()}
    block = take(1024)
    page = create(512 * MIB)
    seen |= {"in use": memory_info(), "arena over": fits(514)}
    seen["page over"] = result("cuMemCreate", byref(c_uint64()), 514 * MIB, properties(), 0)
    call("cuMemFreeAsync", block, 0)
    other_page = create(1536 * MIB)
    seen["pages alone"] = taken()
    for handle in (page, other_page):
        call("cuMemRelease", handle)
    finish(seen | {"arena alone": fits(2048), "at last": taken()})


def refused_by_the_arena():
    start()
    take(8000)
    finish(result("cuMemAllocAsync", byref(c_uint64()), 1024 * MIB, 0))


def page_outlives_its_handle():
    start()
    size = 512 * MIB
    page, address = create(size), reserve(size)
    call("cuMemMap", address, size, 0, page, 0)
    call("cuMemRelease", page)
    seen = [free_bytes()]
    retained = make("cuMemRetainAllocationHandle", address + MIB)
    call("cuMemUnmap", address, size)
    seen.append(free_bytes())
    call("cuMemRelease", retained)
    finish([free // MIB for free in [*seen, free_bytes()]])


def page_beside_idle_memory():
    start()
    use(8192)
    create(16 * MIB)
    finish(taken())


def calls_on_a_full_card():
    start()
    seen = {}
    for name, *arguments in [
        ("cuModuleLoadData", byref(c_uint64()), b"image"),
        ("cuLibraryLoadData", byref(c_uint64()), b"image", None, None, 0, None, None, 0),
        ("cuKernelGetFunction", byref(c_uint64()), 0),
        ("cuGraphLaunch", 0, 0),
        ("cuCtxSetLimit", 0, 0),
    ]:
        use(1024)
        seen[name] = [result(name, *arguments), taken()]
    finish(seen)


def freed_with_cuda_free():
    def cycle():
        call("cuMemFree_v2", make("cuMemAlloc_v2", 6144 * MIB))

    start()
    cycle()
    seen = {"at once": taken(), "has thread": "gpumem" in threads()}
    for _ in range(300):
        cycle()
    wait_until(lambda: taken() <= seen["at once"])
    finish(seen | {"after a loop": taken()})


def managed_beside_idle_memory():
    start()
    use(7168)
    call("cuCtxSynchronize")
    seen = []
    for mib in (512, 2560):
        make("cuMemAllocManaged", mib * MIB, 1)
        seen.append(taken())
    finish(seen)


def context_beside_idle_memory():
    start()
    use(7680)
    finish(result("cuCtxCreate_v2", byref(c_uint64()), 0, 0))


forks.serve(globals())
