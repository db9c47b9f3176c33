"""Policies, the limit and the headroom, by the simulator's counts, on a busy GPU of 8 GiB."""

import os
from pathlib import Path

import pytest
from support import forks, jobs

SCRIPT = Path(__file__).with_name("policy_cases.py")
PATHS = os.pathsep.join(str(jobs.ROOT / path) for path in ("python", "tests", "tests/simulator"))
POLICIES = ["grow", "reserve:4GiB", "hold-peak", "release-idle"]
OUT_OF_MEMORY = 2
PAGE = 128  # The largest, in MiB.


def run(case, *settings, flags=()):
    case = ",".join([case, *settings])
    return forks.run(SCRIPT, [case], env={"PYTHONPATH": PATHS}, flags=["--strict", *flags])[case]


def about(mib):
    return pytest.approx(mib + PAGE / 2, abs=PAGE / 2)


@pytest.mark.parametrize(
    ("policy", "first_use", "step_1", "step_4", "empty_cache"),
    [
        ("grow", 1024, 6144, 6144, 1024),
        ("reserve:4GiB", 4096, 6144, 6144, 4096),
        ("hold-peak", 1024, 6144, 3072 * 1.05, 3072 * 1.05),
        ("release-idle", 1024, 1024, 1024, 1024),
    ],
)
def test_what_a_policy_holds_through_a_job(policy, first_use, step_1, step_4, empty_cache):
    seen = run("life", f"GPUMEM_POLICY={policy}").result
    assert seen["first use"] == about(first_use)
    assert seen["step 1"] == about(step_1)
    assert seen["step 4"] == about(step_4)
    assert seen["empty_cache"] == about(empty_cache)
    assert seen["release"] == about(1024)
    assert seen["has thread"] == (policy == "release-idle")


@pytest.mark.parametrize(("policy", "safe"), [("grow", False), ("hold-peak", True)])
def test_hold_peak_keeps_a_neighbour_from_taking_the_next_steps_memory(policy, safe):
    job = run("neighbour_arrives_between_steps", f"GPUMEM_POLICY={policy}")
    assert job.result == {"neighbour": not safe, "next step": safe}
    assert ("holding 5.25 GiB of GPU 0 for a peak of 5 GiB" in job.stderr) == safe


@pytest.mark.parametrize(
    ("setting", "held"), [("GPUMEM_LIMIT=5200MiB", "5.08"), ("GPUMEM_HEADROOM=3000MiB", "5.07")]
)
def test_hold_peaks_margin_stays_within_the_limit_and_out_of_the_headroom(setting, held):
    job = run("neighbour_arrives_between_steps", "GPUMEM_POLICY=hold-peak", setting)
    assert f"holding {held} GiB of GPU 0 for a peak of 5 GiB; there is no room" in job.stderr


@pytest.mark.parametrize(("policy", "floor"), [("reserve:6GiB", 6144), ("hold-peak", 5376)])
def test_a_floor_that_was_given_away_is_taken_again_as_the_next_step_ends(policy, floor):
    assert run("floor_is_lent", f"GPUMEM_POLICY={policy}").result == [about(floor)] * 3


@pytest.mark.parametrize("policy", ["grow", "reserve:1GiB", "hold-peak", "release-idle"])
def test_two_processes_fit_together_only_under_release_idle(policy):
    turns = run("take_turns", f"GPUMEM_POLICY={policy}").result
    assert turns == [True, policy == "release-idle", True]


def test_a_child_forked_beside_the_thread_can_exit():
    assert run("fork_beside_the_thread", "GPUMEM_POLICY=release-idle").result == 7


def test_live_memory_may_use_the_headroom_and_idle_memory_leaves_it():
    seen = run("headroom", "GPUMEM_HEADROOM=1GiB").result
    assert seen["live"] >= 8000
    assert 7168 - 2 * PAGE <= seen["idle"] <= 7168


def test_the_limit_covers_the_arena_and_the_programs_own_pages_together():
    job = run("limit", "GPUMEM_LIMIT=25%")
    assert job.result == {
        "at first": [2048, 2048],
        "in use": [512, 2048],
        "arena over": False,
        "page over": OUT_OF_MEMORY,
        "pages alone": 2048,
        "arena alone": True,
        "at last": 2048,
    }
    assert "policy grow, limit 25% (2 GiB)" in job.stderr
    assert {event["cause"] for event in job.events("oom")} == {"limit"}


def test_what_the_arena_refuses_never_reaches_the_drivers_pool_which_would_keep_it():
    assert run("refused_by_the_arena", "GPUSIM_FAIL=cuMemAllocAsync:801").result == OUT_OF_MEMORY


def test_a_page_counts_until_its_last_handle_and_mapping_are_gone():
    assert run("page_outlives_its_handle", "GPUMEM_LIMIT=2GiB").result == [1536, 1536, 2048]


@pytest.mark.parametrize("policy", POLICIES)
def test_another_librarys_pages_get_idle_memory_under_every_policy(policy):
    kept = 4096 if policy == "reserve:4GiB" else 0
    assert run("page_beside_idle_memory", f"GPUMEM_POLICY={policy}").result == about(kept + 16)


def test_a_reservation_gives_up_no_more_than_another_library_needs():
    assert run("page_beside_idle_memory", "GPUMEM_POLICY=reserve:100%").result > 8192 - 2 * PAGE


def test_a_new_context_gets_idle_memory():
    assert run("context_beside_idle_memory", flags=["--context-overhead", "512MiB"]).result == 0


@pytest.mark.parametrize(
    "call",
    [
        "cuModuleLoadData",
        "cuLibraryLoadData",
        "cuKernelGetFunction",
        "cuGraphLaunch",
        "cuCtxSetLimit",
    ],
)
def test_a_call_that_needs_memory_fails_only_once_idle_memory_has_gone(call):
    job = run("calls_on_a_full_card", f"GPUSIM_FAIL={call}:2")
    assert job.result[call] == [OUT_OF_MEMORY, 0]


@pytest.mark.parametrize(("policy", "kept"), [("grow", 0), ("reserve:4GiB", 4096)])
def test_what_cuda_free_frees_goes_back_unless_a_loop_is_taking_it_again(policy, kept):
    job = run("freed_with_cuda_free", f"GPUMEM_POLICY={policy}")
    assert job.result == {"at once": about(kept), "has thread": False, "after a loop": about(kept)}


def test_idle_memory_makes_way_for_managed_memory():
    beside_a_little, beside_much = run("managed_beside_idle_memory").result
    assert beside_a_little == 7168
    assert beside_much == about(8192 - 3072 - PAGE)
