"""Beside another preloaded library that interposes dlsym; see programs/interposer.cc."""

import pytest
from support import jobs
from support.jobs import LIBRARY, PROGRAMS
from support.preloads import preloading

INTERPOSER = PROGRAMS / "libinterposer.so"
EXPORTING = PROGRAMS / "libexporting_interposer.so"
ORDERS = {"after": lambda other: [LIBRARY, other], "before": lambda other: [other, LIBRARY]}
OUT_OF_MEMORY = 2

# Asks for 1 MiB and for 128 MiB by each route.
PROGRAM = """
    import ctypes, json
    process, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
    runtime, block = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()
    assert process.cuInit(0) == runtime.cudaFree(None) == 0
    process.getpagesize
    before = process.DriverLookupsSeen()
    routes = {"dlsym": driver.cuMemAlloc_v2, "resolver": runtime.cudaMalloc}
    seen = {"lookups": [process.ProbesSeen(), process.DriverLookupsSeen() > before]}
    routes["link"] = process.cuMemAlloc_v2
    for route, allocate in routes.items():
        seen[route] = [allocate(ctypes.byref(block), ctypes.c_size_t(n << 20)) for n in (1, 128)]
    print(json.dumps(seen))
"""


def run(libraries, mode="replace", route="", source=PROGRAM):
    command = preloading(libraries, jobs.python(source))
    return jobs.simulate(command, flags=["--mode", mode], env={"QUOTA_ROUTE": route})


def step_aside_lines(job):
    return [line for line in job.stderr.splitlines() if line.endswith("; only observing")]


@pytest.mark.parametrize("mode", ["off", "observe", "replace"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("library", "route", "limited"),
    [
        (INTERPOSER, "dlsym", {"dlsym", "resolver", "link"}),
        (INTERPOSER, "resolver", {"resolver"}),
        (EXPORTING, "export", {"dlsym", "resolver", "link"}),
        (EXPORTING, "link", {"link"}),
    ],
    ids=["dlsym", "resolver", "export", "link"],
)
def test_a_quota_holds_wherever_it_does_without_gpumem(library, route, limited, order, mode):
    job = run(ORDERS[order](library), mode, route)
    refused = {
        name: [0, OUT_OF_MEMORY * (name in limited)] for name in ("dlsym", "resolver", "link")
    }
    assert job.result == {"lookups": [1, True]} | refused
    assert job.stats["calls"].get("cuMemCreate", 0) == 0


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("route", ["dlsym", "resolver"])
def test_pytorchs_tensors_stay_within_a_quota_and_one_line_says_why(order, route):
    source = """
        import torch
        torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
        try:
            torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print("refused")
    """
    job = run(ORDERS[order](INTERPOSER), route=route, source=source)
    assert job.stdout == "refused\n"
    (line,) = step_aside_lines(job)
    assert "libinterposer.so" in line


def test_calls_that_go_on_to_a_wrapper_are_still_observed():
    job = run([LIBRARY, EXPORTING], route="export")
    (line,) = step_aside_lines(job)
    assert "libexporting_interposer.so wraps cuMemAlloc too" in line
    assert job.events("summary")[0]["peak_live_bytes"] == 3 * jobs.MIB


def test_a_quota_holds_though_its_dlsym_has_glibcs_version():
    job = run([LIBRARY, PROGRAMS / "libversioned_interposer.so"], route="dlsym")
    assert job.result["dlsym"] == job.result["resolver"] == [0, OUT_OF_MEMORY]


def test_the_arena_serves_beside_an_interposer_that_wraps_nothing():
    job = run([LIBRARY, INTERPOSER])
    assert job.result["lookups"] == [1, True]
    assert job.stats["calls"].get("cuMemAlloc", 0) == 0
    assert step_aside_lines(job) == []


def test_an_interposer_that_hides_the_hooks_is_named():
    source = """
        import ctypes
        assert ctypes.CDLL(None).cuInit(0) == 0
    """
    (line,) = step_aside_lines(run([INTERPOSER, LIBRARY], source=source))
    assert "libinterposer.so hides the program's CUDA calls" in line
