"""Memory that the driver's own pools keep is in no block, and in no arena."""

from simulator.programs import simulate

ON = {"GPUMEM_MODE": "replace"}
KEEP = """
GIB = 1 << 30

def fill_and_keep(pool, size):
    call("cuMemPoolSetAttribute", pool, 4, byref(c_uint64(1 << 60)))
    call("cuMemFreeAsync", make("cuMemAllocFromPoolAsync", size, pool, 0), 0)
    call("cuCtxSynchronize")
"""


def test_the_arena_gets_what_the_default_pool_has_kept():
    source = """
start(1)
fill_and_keep(make("cuDeviceGetDefaultMemPool", 0), 6 * GIB)  # The driver serves another device's.
start(0)
make("cuMemAllocAsync", 6 * GIB, 0)
"""
    calls = simulate(KEEP + source, env=ON, flags=["--gpus", "2"]).stats["calls"]
    assert (calls["cuMemAllocFromPoolAsync"], calls.get("cuMemAllocAsync", 0)) == (1, 0)


def test_a_created_pool_adds_the_arenas_idle_memory_to_what_it_has_kept():
    source = """
start()
pool = make("cuMemPoolCreate", (c_int * 22)(1, 0, 1, 0))
fill_and_keep(pool, 4 * GIB)
call("cuMemFree_v2", allocate(3 * GIB))
finish(result("cuMemAllocFromPoolAsync", byref(c_uint64()), 7 * GIB, pool, 0))
"""
    assert simulate(KEEP + source, env=ON).result == 0


def test_a_failure_blames_what_a_created_pool_has_kept():
    source = """
start()
fill_and_keep(make("cuMemPoolCreate", (c_int * 22)(1, 0, 1, 0)), 6 * GIB)
finish(result("cuMemAlloc_v2", byref(c_uint64()), 3 * GIB))
"""
    job = simulate(KEEP + source, env=ON)
    assert job.result == 2
    assert [failure["cause"] for failure in job.events("oom")] == ["other_libraries"]
    assert "the driver holds 6 GiB for this process" in job.stderr
