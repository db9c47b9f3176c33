"""Imports a framework once, and forks a process for each run. launcher.py starts it.

The worker never touches CUDA, so each child starts the driver, the allocator and gpumem afresh.
"""

import contextlib
import gc
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from benchmarks.runs import Outcome, Run
from benchmarks.workloads import Workload

TIME_LIMIT_SECONDS = 600


def be_child(
    connection: Connection, perform: Callable[[Run], Outcome], run: Run, machine: str, log: Path
) -> NoReturn:
    status = 1
    try:
        signal.alarm(TIME_LIMIT_SECONDS)
        with log.open("a") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
        os.environ["GPUSIM_MACHINE"] = machine
        connection.send(perform(run))
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def serve(connection: Connection) -> None:
    """Answers each request with the child's Outcome, if it has one, and then its exit status."""
    while True:
        try:
            run, machine, log = connection.recv()
        except EOFError:
            return
        job = run.job
        performer = job.framework.value if isinstance(job, Workload) else "program"
        perform = pkgutil.resolve_name(f"benchmarks.perform_{performer}:perform")
        job.load()
        # So that a child's collections do not depend on the runs before it. A program has none,
        # and often takes less time than this.
        if isinstance(job, Workload):
            gc.collect()
        child = os.fork()
        if child == 0:
            be_child(connection, perform, run, machine, log)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        # A child that shared tensors has skipped the destructors that remove these.
        for leftover in Path("/dev/shm").glob(f"torch_{child}_*"):
            leftover.unlink(missing_ok=True)
        connection.send(status)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)  # Unloading PyTorch takes a second.
