"""`gpumem run` beside what LD_PRELOAD held already."""

import shutil
import sys
from pathlib import Path

from support import jobs
from support.jobs import GPUMEM, LIBRARY

RUN = [GPUMEM, "run", "--"]
ALLOCATE = """
import ctypes, gpumem
block = ctypes.c_void_p()
assert ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(block), ctypes.c_size_t(4096)) == 0
print(gpumem.stats()["devices"][0]["live_bytes"])
"""


def preloads(earlier):
    job = jobs.run([*RUN, "printenv", "LD_PRELOAD"], env={"LD_PRELOAD": earlier})
    return job.stdout.strip().split(":")


def test_earlier_preloads_keep_their_order_whatever_separates_them():
    earlier = ["libm.so.6", "librt.so.1", "libdl.so.2"]
    assert preloads(" {} {}::{}".format(*earlier)) == [str(LIBRARY.resolve()), *earlier]


def test_another_copy_of_the_library_is_dropped():
    other = Path(shutil.copy(LIBRARY, ".")).resolve()
    assert preloads(f"{other}:libm.so.6") == [str(LIBRARY.resolve()), "libm.so.6"]


def test_a_job_under_address_sanitizer_still_runs():
    runtime = jobs.run(["gcc", "-print-file-name=libasan.so"]).stdout.strip()
    env = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    assert jobs.simulate([sys.executable, "-c", ALLOCATE], env=env).result == 4096


def test_one_gpumem_inside_another_serves_the_job_and_neither_warns():
    job = jobs.simulate([*RUN, sys.executable, "-c", ALLOCATE])
    assert job.result == 4096
    assert "no process used the library" not in job.stderr
