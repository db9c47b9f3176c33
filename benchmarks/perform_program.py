"""Performs one run of a program, in a process that has not used CUDA yet."""

import contextlib
import gc

from benchmarks import gpusim
from benchmarks.allocator_check import require_served_by
from benchmarks.programs import find_program
from benchmarks.runs import Outcome, Run


def perform(run: Run) -> Outcome:
    gc.disable()  # So that a block's lifetime does not depend on what the worker ran before.
    device, body = find_program(run.workload).load()
    start = gpusim.counts()
    held: list[int] = []
    gpu = device(after_empty_cache=lambda: held.append(gpusim.held_bytes()))
    finished = False
    with contextlib.suppress(gpu.out_of_memory_error):
        body(gpu)
        require_served_by(run.allocator)
        finished = True
    return Outcome([start], gpusim.counts(), finished, gpu.peak_live_bytes(), tuple(held))
