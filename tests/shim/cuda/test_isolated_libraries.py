"""Libraries that the dynamic linker keeps from seeing any preloaded symbol."""

import pytest
from support.jobs import BUILD, PROGRAMS, ROOT, python, simulate

DRIVER = BUILD / "lib" / "gpumem-sim" / "libcuda.so.1"
INVALID_VALUE = 1
PEER_ACCESS_ALREADY_ENABLED = 704
PRELUDE = """
    import ctypes, os, sys
    from ctypes import CFUNCTYPE, byref, c_int, c_uint64, c_void_p
    from cuda_calls import allocate, call, fill, finish, read, start

    def driver_of(plugin):
        plugin.FindInDriver.restype = c_void_p
        def result(name, *arguments):
            function = CFUNCTYPE(c_int)(plugin.FindInDriver(sys.argv[2].encode(), name.encode()))
            return function(*(c_uint64(a) if isinstance(a, int) else a for a in arguments))
        return result

    start()
    block, own = allocate(), c_uint64()
"""


def run(source, mode, *flags):
    command = [*python(PRELUDE + source), PROGRAMS / "liblookup_plugin.so", DRIVER]
    env = {"PYTHONPATH": str(ROOT / "tests" / "simulator")}
    return simulate(command, flags=["--strict", "--mode", mode, *flags], env=env)


@pytest.mark.parametrize(("mode", "its_free"), [("off", 0), ("replace", INVALID_VALUE)])
def test_a_deeply_bound_library_uses_served_blocks_but_cannot_free_them(mode, its_free):
    source = """
    result = driver_of(ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND))
    assert result("cuMemAlloc_v2", byref(own), 512) == 0
    assert result("cuMemsetD8_v2", own, 7, 512) == 0
    assert result("cuMemcpyDtoD_v2", block, own, 512) == 0
    call("cuMemFree_v2", own)
    finish([set(read(block, 512)) == {7}, result("cuMemFree_v2", block)])
    """
    assert run(source, mode).result == [True, its_free]


@pytest.mark.parametrize("mode", ["off", "replace"])
def test_peer_access_that_was_enabled_unseen_covers_served_blocks_once_it_is_asked_for(mode):
    source = """
    import cuda_calls
    result = driver_of(ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND))
    owner = cuda_calls.make("cuCtxGetCurrent")
    start(1)
    assert result("cuCtxEnablePeerAccess", owner, 0) == 0
    finish([cuda_calls.result("cuCtxEnablePeerAccess", owner, 0), fill(block, 0)])
    """
    assert run(source, mode, "--gpus", "2").result == [PEER_ACCESS_ALREADY_ENABLED, 0]


@pytest.mark.parametrize("mode", ["off", "replace"])
def test_a_library_in_a_namespace_of_its_own_has_a_driver_of_its_own(mode):
    source = """
    dlmopen = ctypes.CDLL(None).dlmopen
    dlmopen.restype = c_void_p
    plugin = ctypes.CDLL(None, handle=dlmopen(ctypes.c_long(-1), sys.argv[1].encode(), os.RTLD_NOW))
    result = driver_of(plugin)
    assert result("cuInit", 0) == result("cuCtxCreate_v2", byref(own), 0, 0) == 0
    assert result("cuMemAlloc_v2", byref(own), 512) == result("cuMemFree_v2", own) == 0
    fill(block, 0)
    finish([result("cuMemFree_v2", block), set(read(block, 512)) == {1}])
    """
    assert run(source, mode).result == [INVALID_VALUE, True]
