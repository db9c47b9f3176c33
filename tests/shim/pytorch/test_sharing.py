"""Tensors cross between processes with the library as without it."""

import pytest
from shim.pytorch.comparison import compare

MIB = 1 << 20

EXPECTED = {
    "start_the_consumer": False,
    "writes_cross_both_ways": [[[96, 97, 98, 99], [196, 197, 198, 199]], 299, [1, 2, 3]],
    "views_keep_their_offsets_and_their_storage": [
        1,
        [
            [5, 6, 7, 8],
            [3 * MIB - back for back in (8, 6, 4, 2)],
            [3 * MIB - back for back in (13, 9, 5, 1)],
            [],
        ],
    ],
    "a_models_parameters": True,
    "a_dropped_tensor_lives_until_the_consumer_drops_it": [
        16 * MIB,
        [list(range(2 * MIB - 4, 2 * MIB))],
        0,
        0,
    ],
    "the_next_tensor_takes_the_place_of_one_that_both_have_dropped": [64, 1200],
    "a_tensor_whose_handle_stays_open_is_reused_and_reserved": [1, 64],
    "pending_work_is_ordered_by_the_event": [[4, 5, 6, 7]],
    "on_another_device": ["cuda:1", [0, 1, 2, 3]],
    "from_a_private_pool": [[4, 5, 6, 7]],
    "the_consumer_answers_with_a_tensor": [0, 1, 2, 3],
    "a_spawned_loader_takes_and_returns_tensors": [
        [True, list(range(first, first + 4))] for first in (0, 4, 8)
    ],
    "nothing_is_left": [0, 0],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return compare(tmp_path_factory.mktemp("sharing"), "sharing_cases", list(EXPECTED))


@pytest.mark.parametrize("case", EXPECTED)
def test_it_is_as_without_the_library(runs, case):
    ours, stock = runs
    assert ours[case] == stock[case] == EXPECTED[case]


def test_the_arena_served_all_three_processes_without_complaint(runs):
    ours, _ = runs
    assert [start["mode"] for start in ours.events("start")] == ["replace"] * 3
    assert "gpumem: cannot" not in ours.stderr
