"""Under `ulimit -v`, GPU memory and host memory count against one limit."""

import textwrap

import pytest
from simulator.programs import simulate
from support import schema

PREAMBLE = """
import mmap, resource
GIB = 1 << 30
start()
used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
resource.setrlimit(resource.RLIMIT_AS, (used + 12 * GIB,) * 2)
"""


def with_12_gib_to_spare(source, mode="replace"):
    return simulate(PREAMBLE + textwrap.dedent(source), memory="80GiB", env={"GPUMEM_MODE": mode})


@pytest.mark.parametrize("mode", ["off", "replace"])
def test_the_host_keeps_its_addresses(mode):
    source = "allocate(100 * MIB); finish(len(mmap.mmap(-1, 9 * GIB)) // GIB)"
    assert with_12_gib_to_spare(source, mode).result == 9


def test_ever_larger_blocks_fit_while_each_alone_does():
    source = """
        for gib in range(1, 12):
            call("cuMemFreeAsync", make("cuMemAllocAsync", gib * GIB, 0), 0)
        """
    job = with_12_gib_to_spare(source)
    assert job.stats["calls"].get("cuMemAllocAsync", 0) == 0
    assert job.events("summary")[0]["peak_live_bytes"] == 11 << 30


def test_a_refusal_blames_the_limit_and_not_the_gpu():
    job = with_12_gib_to_spare('finish(result("cuMemAlloc_v2", byref(c_uint64()), 20 * GIB))')
    assert job.result == 2
    (failure,) = schema.validated(job.events("oom"))
    assert failure["cause"] == "limit"
    assert "ulimit -v leaves the process only" in job.stderr
