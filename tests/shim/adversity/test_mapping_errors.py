"""A mapping call that fails after the probe has passed, for another reason than a full device."""

import textwrap

import pytest
from support import forks, jobs
from support.jobs import MIB

NOT_READY, ILLEGAL_ADDRESS = 600, 700
CALLS = ["cuMemCreate", "cuMemMap", "cuMemSetAccess"]

FAIL = """
import atexit, ctypes, json, os

@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
def interceptor(symbol):
    fails = symbol.decode().startswith(os.environ["CALLS"])
    return int(os.environ["ERROR"]) if fails else 0

def fail_from_now_on():
    ctypes.CDLL(None).gpusimIntercept(interceptor)
    atexit.register(ctypes.CDLL(None).gpusimIntercept, None)  # Before Python shuts down.
"""

TENSORS = """
    import torch
    from support import forks

    def block(mebibytes):
        return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")

    def tensors():
        early, dropped = torch.arange(4).cuda(), block(400)
        del dropped
        fail_from_now_on()
        try:
            late = [block(size) for size in (500, 20, 20)]
        except RuntimeError as error:
            return print(json.dumps(str(error)))
        late[0][:4].copy_(torch.arange(4, dtype=torch.uint8))
        values = [early.tolist(), late[0][:4].tolist()]
        held = torch.cuda.mem_get_info()[1] - torch.cuda.mem_get_info()[0]
        print(json.dumps([values, torch.cuda.memory_allocated(), held]))

    forks.serve(globals())
"""
RECOVERIES = [f"tensors,CALLS={call},ERROR={NOT_READY}" for call in CALLS]
STICKY = f"tensors,CALLS=cuMem,ERROR={ILLEGAL_ADDRESS}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("mapping_errors"))
        _, script = jobs.python(FAIL + textwrap.dedent(TENSORS))
        return forks.run(script, [*RECOVERIES, STICKY], memory="2GiB")


def step_aside_lines(job):
    return [line for line in job.stderr.splitlines() if line.endswith("; only observing")]


@pytest.mark.slow
@pytest.mark.parametrize(("call", "case"), list(zip(CALLS, RECOVERIES, strict=True)))
def test_pytorchs_allocator_takes_over_and_the_arena_gives_its_idle_pages_back(runs, call, case):
    values, allocated, held = runs[case].result
    assert values == [[0, 1, 2, 3]] * 2
    assert allocated == 540 * MIB + 512
    assert held < 600 * MIB
    (line,) = step_aside_lines(runs[case])
    assert f"{call} gave CUDA_ERROR_NOT_READY" in line


@pytest.mark.slow
def test_a_sticky_error_reaches_pytorch(runs):
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in runs[STICKY].result
    assert step_aside_lines(runs[STICKY]) == []


@pytest.mark.parametrize("function", ["cudaMalloc", "cudaMallocAsync"])
@pytest.mark.parametrize(
    ("calls", "error", "result"),
    [("cuMemMap", NOT_READY, 0), ("cuMem", ILLEGAL_ADDRESS, ILLEGAL_ADDRESS)],
)
def test_the_driver_takes_over_unless_the_error_is_sticky(function, calls, error, result):
    source = f"""
        def allocate(size):
            block = ctypes.c_void_p()
            allocation = ctypes.CDLL("libcudart.so.13").{function}
            return allocation(ctypes.byref(block), ctypes.c_size_t(size), None)

        assert allocate(1) == 0
        fail_from_now_on()
        print([allocate(100 << 20) for _ in range(3)])
    """
    env = {"CALLS": calls, "ERROR": str(error)}
    job = jobs.simulate(jobs.python(FAIL + textwrap.dedent(source)), env=env)
    assert job.result == [result] * 3
    assert len(step_aside_lines(job)) == (result == 0)
