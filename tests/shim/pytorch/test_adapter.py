"""The unmodified CUDA build of PyTorch on the arena."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.jobs import GIB, MIB, python, simulate

CASES = Path(__file__).with_name("cases.py")
# Their results do not depend on who serves the memory.
SAME_AS_STOCK = [
    "first_allocation_on_a_new_thread",
    "record_stream",
    "graph",
    "two_devices",
    "pointer_queries",
    "forked_child",
]
OTHERS = [
    "tensors",
    "statistics",
    "raw_blocks",
    "fragmentation",
    "out_of_memory",
    "private_pool",
    "pools_and_the_arena_share_the_card",
]


def run_cases(*names, flags=(), **options):
    flags = ["--strict", "--gpus", "2", *flags]
    return simulate([sys.executable, CASES, *names], memory="2GiB", flags=flags, **options)


@pytest.fixture(scope="module")
def job():
    return run_cases(*SAME_AS_STOCK, *OTHERS)


@pytest.fixture(scope="module")
def stock():
    return run_cases(*SAME_AS_STOCK, "fragmentation", "out_of_memory", flags=["--mode", "off"])


def test_nothing_is_reused_or_unmapped_too_early(job):
    assert job.stats["violations"] == 0
    assert [start["mode"] for start in job.events("start")] == ["replace"]


@pytest.mark.parametrize("case", SAME_AS_STOCK)
def test_it_works_as_without_the_library(job, stock, case):
    assert job.result[case] == stock.result[case]


def test_the_driver_describes_a_tensor(job):
    assert all(job.result["pointer_queries"])


def test_tensors_come_from_the_arena(job):
    assert job.result["tensors"] == {"round_trip": True, "native": 0, "empty_is_null": True}


def test_the_statistics_follow_the_tensors(job):
    seen = job.result["statistics"]
    peaks = {"peak_allocated": 100 * MIB + 1024, "peak_reserved": 102 * MIB}
    assert seen["both"] == {"allocated": 100 * MIB + 1024, "reserved": 102 * MIB, **peaks}
    assert seen["one"] == {"allocated": 1024, "reserved": 102 * MIB, **peaks}
    assert seen["emptied"] == {"allocated": 1024, "reserved": 2 * MIB, **peaks}
    assert (seen["reset"]["peak_allocated"], seen["reset"]["peak_reserved"]) == (1024, 2 * MIB)
    assert (seen["requested"], seen["count"], seen["accelerator"]) == (1000, 1, 1024)


def test_an_idle_byte_is_reserved_or_free_and_never_both(job):
    assert job.result["statistics"]["unexplained"] == 0


def test_raw_blocks_are_served_and_a_double_free_raises(job):
    expected = {"allocated": 5120, "native": False, "after": 0, "double_free": True}
    assert job.result["raw_blocks"] == expected


def test_a_block_fits_where_the_native_allocator_is_too_fragmented(job, stock):
    assert stock.result["fragmentation"] == "out of memory"
    assert job.result["fragmentation"] == 1024


def test_out_of_memory_raises_pytorchs_error_with_true_figures(job, stock):
    seen = job.result["out_of_memory"]
    opening = (
        "CUDA out of memory. Tried to allocate 1024.00 MiB. "
        "GPU 0 has a total capacity of 2.00 GiB of which 512.00 MiB is free."
    )
    assert stock.result["out_of_memory"]["message"].startswith(opening)
    assert seen["message"].startswith(opening)
    assert "1.50 GiB is allocated by PyTorch, and 0 bytes is reserved" in seen["message"]
    assert (seen["count"], seen["next_fits"]) == (1, 1792 * MIB)


def test_record_stream_holds_a_block_back(job):
    assert job.result["record_stream"] == {"reused_at_once": False, "read": [1]}


def test_without_record_stream_the_same_program_is_caught():
    job = run_cases("forgotten_record_stream", status=None)
    assert job.result["forgotten_record_stream"]["reused_at_once"]
    assert job.stats["violations"] > 0


def test_private_pools_stay_native_and_are_counted(job):
    assert job.result["private_pool"] == {
        "native": [False, True, False],
        "allocated": 6 * MIB,
        "shared": {"reused_at_once": False, "read": [1]},
    }
    assert job.result["graph"] == {"native": True, "copied": list(range(8))}


def test_pools_and_the_arena_give_memory_to_each_other(job):
    assert job.result["pools_and_the_arena_share_the_card"] == 1536


def test_a_reserve_survives_empty_cache_beside_the_users_native_options():
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    job = run_cases("statistics", flags=["--policy", "reserve:1GiB"], env=env)
    assert job.result["statistics"]["emptied"]["reserved"] == GIB
    assert job.result["statistics"]["unexplained"] == 0


def assert_only_observes(job, reason):
    assert job.events("start")[0]["mode"] == "observe"
    (line,) = [line for line in job.stderr.splitlines() if "only observing" in line]
    assert reason in line
    assert job.stats["calls"]["cuMemCreate"] == 0
    assert job.events("summary")[0]["peak_live_bytes"] >= 3 * 8000


def test_another_backend_is_left_alone():
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    job = run_cases("two_devices", "record_stream", env=env)
    assert_only_observes(job, "PyTorch is not using its native allocator")


def test_an_allocator_that_is_not_recognised_is_only_observed(tmp_path):
    """Runs a copy of PyTorch, made of links, whose allocator library is stripped."""
    installed = Path(find_spec("torch").origin).parent
    (tmp_path / "nvidia").symlink_to(installed.with_name("nvidia"))
    (tmp_path / "torch" / "lib").mkdir(parents=True)
    for entry in [*installed.iterdir(), *(installed / "lib").iterdir()]:
        link = tmp_path / "torch" / entry.relative_to(installed)
        if entry.name == "libc10_cuda.so":
            subprocess.run(["strip", "-o", link, entry], check=True)
        elif not link.exists():
            link.symlink_to(entry)

    job = run_cases("tensors", env={"PYTHONPATH": str(tmp_path)})
    assert job.result["tensors"] == {"round_trip": True, "native": 3, "empty_is_null": True}
    assert_only_observes(job, "it has no symbol table")


def test_a_tensor_of_the_function_that_starts_cuda_dies_without_the_collector():
    source = """
        import gc, torch

        def first_use():
            tensor = torch.empty(1 << 20, device="cuda")

        gc.disable()
        first_use()
        print(torch.cuda.memory_allocated())
        """
    assert simulate(python(source)).result == 0
