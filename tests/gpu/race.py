"""Races gpumem against PyTorch's two allocators, and sets the simulator's peak beside each."""

import importlib.util
import json
import sys
import time

from processes import SkippedError

JOBS = ("fixed", "varying", "generate")
MIB = 1 << 20
# Whether each has the library, and its environment. The last is the control for the times.
ALLOCATORS = {
    "default": (False, {}),
    "expandable": (False, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
    "gpumem": (True, {}),
    "default again": (False, {}),
}
SIMULATE = ["bin/gpumem", "simulate", "--gpu", "H100", "--max-steps", "all", "--allow-writes", "/"]


def figures_of(process):
    return json.loads(process.finish()[0].splitlines()[-1])


def await_imports(process):
    while process.popen.poll() is None and time.monotonic() < process.deadline:
        if "ready" in process.output():
            return
        time.sleep(0.1)


def start_simulated(runner, command, library, env):
    mode = ["--mode", "replace" if library else "off"]
    process = runner.start([*SIMULATE, *mode, "--", *command], library=False, env=env)
    process.library = library  # The command preloads it.
    return process


def race(runner, job, size):
    """Returns a table. Only one process at a time runs, so that none slows another."""
    if importlib.util.find_spec("transformers") is None:
        raise SkippedError("needs transformers")
    command = [sys.executable, "race_job.py", job, size]
    real, simulated = {}, {}
    try:
        for name, (library, env) in ALLOCATORS.items():
            real[name] = runner.start(command, library=library, env=env)
            if name != "default again":
                simulated[name] = start_simulated(runner, command, library, env)
        for process in (*real.values(), *simulated.values()):
            await_imports(process)
        measured = {name: figures_of(process) for name, process in real.items()}
        for process in simulated.values():  # Their times do not count, so they run together.
            process.begin()
        predicted = {name: figures_of(process) for name, process in simulated.items()}
    finally:
        for process in (*real.values(), *simulated.values()):
            process.popen.terminate()

    lines = [
        "",
        "allocator      step ms  ratio  first half s  live MiB  held MiB  outside MiB  "
        "simulated: live     held",
    ]
    for name, got in measured.items():
        ratio = got["step_ms"] / measured["default"]["step_ms"]
        line = (
            f"{name:13} {got['step_ms']:8.1f} {ratio:6.3f}"
            f" {got['first_half_s']:13.2f} {got['live'] // MIB:9} {got['held'] // MIB:9}"
            f" {got['outside'] // MIB:12}"
        )
        if name in predicted:
            line += f" {predicted[name]['live'] // MIB:16} {predicted[name]['held'] // MIB:8}"
        lines.append(line)
    return "\n".join(lines)
