"""Legacy IPC through ctypes, and processes to make the calls in, for test_sharing.py's programs."""

import ctypes
import multiprocessing
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda_calls import MIB, allocate, call, free_bytes, make, read, result, start

INVALID_VALUE, MAP_FAILED, INVALID_HANDLE, NOT_SUPPORTED = 1, 205, 400, 801


class Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class Process:
    """A fork of the main process, which never uses CUDA. Calling it runs a function there."""

    def __init__(self, device=0, **env):
        self.pipe, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            self.pipe.close()
            os.environ.update(env)
            serve(theirs, device)
        self.pid = pid
        theirs.close()
        self(os.getpid)

    def __call__(self, function, *arguments):
        self.begin(function, *arguments)
        return self.pipe.recv()

    def begin(self, function, *arguments):
        self.pipe.send((function, arguments))

    def end(self):
        """By the C library's exit, with its handlers."""
        self.pipe.send(None)
        assert os.waitpid(self.pid, 0)[1] == 0

    def kill(self):
        os.kill(self.pid, 9)
        os.waitpid(self.pid, 0)


def serve(pipe, device):
    start(device)
    try:
        while request := pipe.recv():
            pipe.send(request[0](*request[1]))
    except EOFError:
        pass
    ctypes.CDLL(None).exit(0)


def write(address, value, size=8):
    call("cuMemsetD8_v2", address, value, size)
    call("cuCtxSynchronize")


def first_byte(address):
    return read(address, 1)[0]


def try_export(address):
    """Gives the handle, or the error."""
    handle = Handle()
    return result("cuIpcGetMemHandle", ctypes.byref(handle), address) or bytes(handle)


def share(size=8 * MIB, value=7):
    """Gives a new block's address and handle."""
    address = allocate(size)
    write(address, value, min(size, 4096))
    return address, try_export(address)


def share_cached(size=8 * MIB, value=7):
    """The same for a stream-ordered block, which is shared as a framework's tensor is."""
    address = make("cuMemAllocAsync", size, 0)
    write(address, value, min(size, 4096))
    return address, try_export(address)


def free_cached(*addresses):
    for address in addresses:
        call("cuMemFreeAsync", address, 0)


def try_allocate(size):
    return result("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), size)


def release():
    ctypes.CDLL(None).gpumem_release()


def lent():
    return ctypes.CDLL(None).gpumem_lent_bytes(0)


def try_open(handle):
    """Gives the address, or the error."""
    address = ctypes.c_uint64()
    arguments = ctypes.byref(address), Handle.from_buffer_copy(handle), 1
    return result("cuIpcOpenMemHandle_v2", *arguments) or address.value


def close(address):
    call("cuIpcCloseMemHandle", address)


def free(address):
    call("cuMemFree_v2", address)


def churn(value=255):
    """Overwrites all idle memory, moves its pages, and gives them back to the driver."""
    for size in (8 * MIB, 24 * MIB):
        blocks = [allocate(size) for _ in range(2)]
        for block in blocks:
            write(block, value, size)
        for block in blocks:
            free(block)
    release()


def read_from_threads(handles):
    """Gives the first bytes that were seen by each of two threads for each handle."""

    def read_again_and_again(handle):
        start()
        seen = set()
        for _ in range(30):
            address = try_open(handle)
            seen.add(first_byte(address))
            close(address)
        return seen

    with ThreadPoolExecutor(2 * len(handles)) as threads:
        return list(threads.map(read_again_and_again, handles * 2))


def end_capture(stream):
    call("cuStreamEndCapture", stream, ctypes.byref(ctypes.c_void_p()))


def eventually_free(expected):
    """An exporter learns of a death on a thread of its own."""
    for _ in range(3000):
        if free_bytes() == expected:
            return True
        time.sleep(0.01)
    return False


def footprint():
    """How many threads, and how many sockets, the process has."""
    links = [link for link in list(Path("/proc/self/fd").iterdir()) if link.exists()]
    sockets = [link for link in links if str(link.readlink()).startswith("socket:")]
    return len(list(Path("/proc/self/task").iterdir())), len(sockets)


def leave_descriptors(count):
    """Lets the process open only so many more; or with None, as many as it may."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if count is None:
        return
    # The library's thread closes what it has sent only after the other process has it.
    listings = []
    while len(listings) < 3 or listings[-3] != listings[-1]:
        time.sleep(0.1)
        listings.append(sorted(Path("/proc/self/fd").iterdir()))
    numbers = [os.dup(0) for _ in range(count + 1)]
    for number in numbers:
        os.close(number)
    resource.setrlimit(resource.RLIMIT_NOFILE, (numbers[-1], most))


def fork_a_sleeper():
    if (pid := os.fork()) == 0:
        time.sleep(120)
        os._exit(0)
    return pid


def fork_a_child_that_exits():
    if (pid := os.fork()) == 0:
        ctypes.CDLL(None).exit(0)
    return os.waitpid(pid, 0)[1]
