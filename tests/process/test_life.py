"""Forks, signals, threads' ends and exits, while the library is at work."""

import functools

import pytest
from support import jobs
from support.jobs import LIBRARY, PROGRAMS
from support.preloads import preloading, system_library

PROGRAM = PROGRAMS / "process_scenarios"
# With it, the library has a thread of its own.
RELEASING = {"GPUMEM_POLICY": "release-idle"}


def run(name, libraries=(LIBRARY,), env=None):
    """Checks that it ends well, and that nothing failed which the library only warns of."""
    job = jobs.simulate(
        ["timeout", "60", *preloading(libraries, [PROGRAM, name])],
        memory="2GiB",
        flags=["--strict", "--gpus", "2"],
        env={"GPUMEM_TRACE": "job.trace"} | (env or {}),
    )
    assert job.events("start")[0]["mode"] == "replace"
    assert "gpumem: cannot" not in job.stderr.replace("gpumem: cannot tell", "")
    return job


@pytest.mark.parametrize(
    "name",
    [
        "a_child_can_load_a_library",
        "the_programs_fork_handler_waits_for_an_allocating_thread",
        "a_childs_calls_fail_and_its_threads_end",
        "a_handler_forks",
        "a_handler_frees_and_asks_for_figures",
        "interrupted_system_calls_are_taken_up_again",
        "ending_threads_allocate_and_free",
        "a_cancelled_thread_leaves_no_lock_behind",
    ],
)
def test_the_job_runs_on_and_writes_one_summary(name):
    assert len(run(name).events("summary")) == 1


@pytest.mark.parametrize("shut_down", ["0", "1"])
def test_threads_allocate_through_the_exit(shut_down):
    job = run("threads_allocate_through_the_exit", env=RELEASING | {"GPUSIM_SHUT_DOWN": shut_down})
    assert len(job.events("summary")) == 1


def test_an_exit_in_a_handler_ends_the_process_wherever_it_comes():
    job = run("a_handler_exits")
    # Each copy of the process writes one too, unless it was interrupted under a lock.
    assert 1 < len(job.events("summary")) <= job.result


def test_an_exit_in_a_handler_ends_the_librarys_threads_too():
    run("a_timer_exits_while_memory_is_shared", env=RELEASING)


@pytest.mark.parametrize("heap", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
@pytest.mark.parametrize("order", [list, reversed], ids=["before", "after"])
def test_another_malloc_is_preloaded(heap, order):
    beside = functools.partial(run, libraries=list(order([system_library(heap), LIBRARY])))
    assert len(beside("threads_do_everything_at_once", env=RELEASING).events("summary")) == 2
    assert len(beside("a_childs_calls_fail_and_its_threads_end").events("summary")) == 1
