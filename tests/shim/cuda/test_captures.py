"""Every way of beginning a capture is seen, so that no fence spoils one."""

import os
import re

import pytest
from shim.cuda.test_abis import HEADER
from support import jobs
from support.jobs import LIBRARY, PROGRAMS, ROOT
from support.preloads import preloading

PATHS = os.pathsep.join(str(ROOT / "tests" / folder) for folder in ("simulator", "shim/cuda"))


def test_every_function_that_the_headers_have_for_it_is_hooked():
    names = set(re.findall(r"PFN_(cuStream(?:Begin|End)[A-Za-z]*)_v", HEADER.read_text()))
    exported = jobs.run(["nm", "-D", "--defined-only", "--format=just-symbols", LIBRARY]).stdout
    assert len(names) >= 5
    assert {name + twin for name in names for twin in ("", "_ptsz")} <= set(exported.split())


@pytest.mark.parametrize("twin", ["", "_ptsz"])
@pytest.mark.parametrize(
    ("begin", "end"),
    [
        ("cuStreamBeginRecaptureToGraph", "cuStreamEndCapture"),
        ("cuStreamBeginCaptureToCig", "cuStreamEndCaptureToCig"),
    ],
)
def test_no_fence_is_set_until_the_capture_ends(begin, end, twin):
    # newer_captures.cc counts as a wrapper, so its process has no arena. It does set a fence to
    # close another process's block.
    importer = f"""
        from cuda_calls import *
        from sharing_calls import *

        def linked(name, *arguments):
            return getattr(ctypes.CDLL(None), name + "{twin}")(*map(c_uint64, arguments))

        start()
        stream, graph = 0 if "{twin}" else new_stream(), c_uint64()
        handle = bytes.fromhex(input())
        theirs = try_open(handle)
        assert linked("{begin}", stream, 2, 0, 0, 0) == 0
        close(theirs)
        assert linked("{end}", stream, ctypes.addressof(graph)) == 0
        close(try_open(handle))
    """
    libraries = [LIBRARY, PROGRAMS / "libnewer_captures.so"]
    command = [str(word) for word in preloading(libraries, jobs.python(importer, "importer.py"))]
    exporter = f"""
        from sharing_calls import *
        import subprocess
        start()
        subprocess.run({command}, input=share()[1].hex(), text=True, check=True)
    """
    env = {"PYTHONPATH": PATHS, "PYTHONDONTWRITEBYTECODE": "1"}
    assert jobs.simulate(jobs.python(exporter), env=env).stats["calls"]["cuEventSynchronize"] == 2
