"""PyTorch's features work with the library as without it."""

import pytest
from shim.pytorch.comparison import compare

SAME_AS_STOCK = [
    "tensors_freed_during_a_capture",
    "a_graph_reads_a_table_that_was_freed_since",
    "a_tensor_takes_a_dead_graphs_memory",
    "graphs_that_share_a_pool",
    "pool_that_lends_its_memory",
    "lending_under_a_cap",
    "a_pool_beside_tensors_under_a_cap",
    "pool_with_its_own_allocator",  # PyTorch 2.5 never frees it, which the case above would count.
    "caching_switched_off",
    "cudnn_benchmark",
    "cudnn_benchmark_that_overreaches",
    "failure_right_after_a_cudnn_benchmark",
    "forked_loader",
    "spawned_loader",
    "dlpack_round_trip",
    "lazy_clone",
    "copies_between_devices",
    "data_parallel",
    "graphed_callable",
    "reduce_overhead_with_branches",
    "statistics_in_a_compiled_function",
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    env = {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    cases = ["a_capture_takes_the_arenas_idle_memory", *SAME_AS_STOCK]
    return compare(folder, "feature_cases", cases, env=env)


@pytest.mark.parametrize("case", SAME_AS_STOCK)
def test_it_is_as_without_the_library(runs, case):
    ours, stock = runs
    assert ours[case] == stock[case]


def test_the_cases_see_what_they_compare(runs):
    ours, _ = runs
    assert ours.mode == "replace"
    assert ours["a_graph_reads_a_table_that_was_freed_since"] == [list(range(8))] * 3
    assert ours["graphs_that_share_a_pool"] == list(range(8, 16))
    assert ours["copies_between_devices"] == [True, True]
    assert ours["data_parallel"][:2] == [list(range(8)), list(range(0, 16, 2))]
    trees = ours["reduce_overhead_with_branches"]
    assert trees["branches"] == 2
    assert trees["restores"] > 0


def test_a_pool_lends_before_the_cap_is_passed(runs):
    borrowed, refusal, _ = runs[0]["lending_under_a_cap"]
    assert borrowed
    assert refusal == "CUDA out of memory. Tried to allocate 210.00 MiB"


def test_a_failure_in_a_pool_counts_the_arenas_tensors_too(runs):
    (_, allocated), _ = runs[0]["a_pool_beside_tensors_under_a_cap"]
    assert 400 <= float(allocated.removesuffix(" MiB")) < 401


def test_only_failures_that_reach_the_program_are_reported(runs):
    ours, _ = runs
    assert ours["cudnn_benchmark_that_overreaches"] == 2
    assert ours.events("summary")[0]["failures"] == ours.stdout.count("CUDA out of memory")


def test_a_capture_gets_idle_memory_that_pytorch_would_keep(runs):
    ours, stock = (run["a_capture_takes_the_arenas_idle_memory"] for run in runs)
    assert (ours, stock) == (1024, "out of memory")
