"""Loops whose steps take microseconds cost few driver calls and few bytes of output."""

import json
from collections import Counter

import pytest
from support import jobs, schema

PASSES = 20_000
# Prints the driver's counts before and after the second of two loops.
MEASURE = f"""
import json
from benchmarks import gpusim
counts = []
for _ in range(2):
    run({PASSES})
    counts.append(gpusim.counts().calls)
print(json.dumps(counts))
"""
PYTORCH = """
import torch
def run(passes):
    x = torch.empty(1 << 20, device="cuda")
    for _ in range(passes):
        x = x * 0.5
"""
JAX = """
import jax.numpy as jnp
start = jnp.ones((256, 256))
def run(passes):
    x = start
    for _ in range(passes):
        x = x + x
    x.block_until_ready()
"""
STREAM_ORDERED = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
context, stream, block = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == cuda.cuStreamCreate(ctypes.byref(stream), 1) == 0
def run(passes):
    for _ in range(passes):
        assert cuda.cuMemAllocAsync(ctypes.byref(block), ctypes.c_size_t(4096), stream) == 0
        assert cuda.cuMemFreeAsync(block, stream) == 0
"""


def run(source, **env):
    """The job, and its driver calls a pass."""
    job = jobs.simulate(jobs.python(source + MEASURE), env={"PYTHONPATH": str(jobs.ROOT)} | env)
    before, after = map(Counter, job.result)
    return job, {name: count / PASSES for name, count in (after - before).items()}


def test_pytorchs_loop_makes_few_fences_and_a_small_report_that_its_trace_gives_again():
    job, calls = run(PYTORCH, GPUMEM_TRACE="job.trace")
    assert calls["cuLaunchKernel"] == 1
    assert sum(calls.values()) - stock_calls(PYTORCH) < 0.1

    steps = job.events("step")
    assert len(steps) < 2 * PASSES / 16
    total = job.events("summary")[0]["steps"]
    assert sum(step.get("merged_steps", 1) for step in steps) == steps[-1]["step"] == total
    assert total == pytest.approx(2 * PASSES, abs=4)
    schema.validated(steps[-3:])

    replay = jobs.run([jobs.GPUMEM, "replay", "--json", "job.trace"])
    assert json.loads(replay.stdout)["steps"] == total
    assert [step["step"] for step in replay.events("step")] == [step["step"] for step in steps]


def stock_calls(source):
    return sum(run(source, GPUMEM_MODE="off")[1].values())


def test_an_eager_operation_of_jaxs_makes_about_as_many_driver_calls_as_in_stock_jax():
    assert sum(run(JAX)[1].values()) - stock_calls(JAX) < 0.2


def test_a_stream_ordered_pair_on_a_known_stream_seldom_calls_the_driver():
    assert stock_calls(STREAM_ORDERED) == pytest.approx(2, abs=0.01)
    assert sum(run(STREAM_ORDERED)[1].values()) < 0.1


def test_what_is_known_of_a_stream_gives_way_to_a_capture_a_new_pool_and_its_end():
    source = """
import json
from benchmarks import gpusim
def allocate():
    before = gpusim.counts().calls.get("cuMemAllocAsync", 0)
    result = cuda.cuMemAllocAsync(ctypes.byref(block), ctypes.c_size_t(4096), stream)
    seen.append([result, gpusim.counts().calls.get("cuMemAllocAsync", 0) > before])

seen, graph, pool = [], ctypes.c_void_p(), ctypes.c_void_p()
run(3)
allocate()
assert cuda.cuStreamBeginCapture_v2(stream, 2) == 0
allocate()
assert cuda.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
allocate()
pinned_on_device_0 = (ctypes.c_int * 22)(1, 0, 1, 0)
assert cuda.cuMemPoolCreate(ctypes.byref(pool), pinned_on_device_0) == 0
assert cuda.cuDeviceSetMemPool(0, pool) == 0
allocate()
assert cuda.cuMemPoolDestroy(pool) == 0
allocate()
assert cuda.cuStreamDestroy_v2(stream) == 0
allocate()
print(json.dumps(seen))
"""
    job = jobs.simulate(jobs.python(STREAM_ORDERED + source), env={"PYTHONPATH": str(jobs.ROOT)})
    *valid, (result, _) = job.result
    served, forwarded = [0, False], [0, True]
    assert valid == [served, forwarded, served, forwarded, served]
    assert result != 0
