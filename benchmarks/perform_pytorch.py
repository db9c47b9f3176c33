"""Performs one run of a PyTorch workload, in a process that has not used CUDA yet."""

import contextlib

import torch

from benchmarks import gpusim
from benchmarks.allocator_check import require_served_by
from benchmarks.operator_checking import OperatorChecking
from benchmarks.runs import Allocator, Outcome, Run
from benchmarks.workloads import WORKLOADS


def install_plugin(allocator: Allocator) -> None:
    if plugin := allocator.plugin:
        torch.cuda.memory.change_current_allocator(
            torch.cuda.memory.CUDAPluggableAllocator(
                str(plugin.library), plugin.allocate, plugin.free
            )
        )


def perform(run: Run) -> Outcome:
    install_plugin(run.allocator)
    counts = [gpusim.counts()]
    finished = False
    checking = OperatorChecking() if run.check_operators else contextlib.nullcontext()  # type: ignore[no-untyped-call]
    with contextlib.suppress(torch.OutOfMemoryError):
        if run.steps == 0:
            torch.empty(1, device="cuda")
        else:
            with checking:
                for _ in WORKLOADS[run.workload].run(run.size, run.steps, run.seed):
                    counts.append(gpusim.counts())
        require_served_by(run.allocator)
        finished = True
    live = None if run.allocator.plugin else torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return Outcome(counts, gpusim.counts(), finished, live)
