"""Checks gpumem, and what it assumes of the driver, on a real GPU. See docs/hardware.md.

Runs from the kit that `scripts/gpu-check --pack` builds, with the standard library and PyTorch.
"""

import argparse
import ctypes
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

KIT = Path(__file__).resolve().parent
GIB = 1 << 30
DEADLINE = time.monotonic() + 570
SCENARIO_PROGRAMS = (
    "driver_scenarios",
    "hardware_scenarios",
    "runtime_scenarios",
    "runtime_scenarios_per_thread",
    "runtime_scenarios_static",
)
PYTORCH_CASES = (
    "first_allocation_on_a_new_thread",
    "record_stream",
    "graph",
    "pointer_queries",
    "forked_child",
)
SHARING_CASES = (
    "start_the_consumer",
    "writes_cross_both_ways",
    "views_keep_their_offsets_and_their_storage",
    "a_models_parameters",
    "pending_work_is_ordered_by_the_event",
    "the_consumer_answers_with_a_tensor",
    "nothing_is_left",
)


class SkippedError(Exception):
    pass


class FailedError(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise FailedError(complaint)


def run(command, *, library):
    """Returns the command's output and, with the library, its report."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GPUMEM_")}
    preloads = [path for path in env.get("LD_PRELOAD", "").split(":") if "libgpumem" not in path]
    env["LD_PRELOAD"] = ":".join(filter(None, ["./libgpumem.so" if library else "", *preloads]))
    if command[0] != sys.executable:  # PyTorch brings its own runtime.
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [".", env.get("LD_LIBRARY_PATH")]))

    with tempfile.NamedTemporaryFile("r") as report:
        env |= {"GPUMEM_STRICT": "1", "GPUMEM_REPORT": report.name}
        timeout = min(120, DEADLINE - time.monotonic())
        require(timeout > 0, "not run, for lack of time")
        try:
            done = subprocess.run(
                command, cwd=KIT, env=env, capture_output=True, text=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise FailedError(f"still running after {timeout:.0f} s") from None
        events = [json.loads(line) for line in report]

    if done.returncode == 77:
        raise SkippedError(done.stdout.strip())
    side = "with" if library else "without"
    output = (done.stdout + done.stderr)[-3000:]
    require(done.returncode == 0, f"status {done.returncode} {side} the library\n{output}")
    served = any(event["event"] == "start" and event["mode"] == "replace" for event in events)
    require(served == library, f"the arena was {'' if served else 'not '}used {side} the library")
    return done.stdout, events


def check_contract():
    output, _ = run(["./driver_contract_test", "--gtest_brief=1"], library=False)
    return output.strip()


def check_doctor():
    output, _ = run(["bin/gpumem", "doctor", "--python", sys.executable], library=False)
    require("the arena served it a tensor" in output, output)
    return "\n" + output.strip()


def measure_costs():
    return run(["./driver_costs"], library=False)[0].strip()


def check_scenario(program, name):
    """A failure with the library is gpumem's only if the scenario passes without it."""
    try:
        run([f"./{program}", name], library=True)
    except FailedError:
        run([f"./{program}", name], library=False)
        raise


def check_legacy_ipc():
    run(["./driver_contract_test", "--gtest_brief=1", "--gtest_filter=LegacyIpc.*"], library=True)
    output, _ = run([sys.executable, "open_without_the_library.py"], library=True)
    return f"a process without the library gets {output.strip()}"


def check_pytorch_cases(script, cases):
    command = [sys.executable, script, *cases]
    stock, ours = (run(command, library=library)[0] for library in (False, True))
    require(ours == stock, f"with the library: {ours}without: {stock}")


def check_losses(steps):
    command = [sys.executable, "deterministic_training.py", str(steps)]
    stock, ours = (json.loads(run(command, library=library)[0]) for library in (False, True))
    first, last = float.fromhex(stock[0]), float.fromhex(stock[-1])
    require(last < first, f"the model did not learn ({first} to {last}), so the losses say nothing")
    if ours != stock:
        again = json.loads(run(command, library=False)[0])
        require(again == stock, "two runs without the library differ, so the losses say nothing")
        raise FailedError(f"with the library: {ours}\nwithout: {stock}")
    return f"{steps} identical losses, from {first:.4f} to {last:.4f}"


def check_policies():
    seen = json.loads(run([sys.executable, "release_and_limit.py"], library=True)[0])
    require(seen == {"total": GIB, "properties": GIB, "over": False, "released": True}, f"{seen}")


def check_nccl():
    for library in (False, True):
        output = run([sys.executable, "nccl_registration.py"], library=library)[0]
        extremes = json.loads(output.splitlines()[-1])
        require(extremes == [3, 3], f"{extremes} {'with' if library else 'without'} the library")


def train_in_jax(*, library):
    if importlib.util.find_spec("jax") is None:
        raise SkippedError("it is not installed")
    return run([sys.executable, "jax_training.py"], library=library)


def check_jax_results():
    stock, ours = (train_in_jax(library=library)[0] for library in (False, True))
    require(ours == stock, f"with the library: {ours}without: {stock}")


def check_jax_memory():
    _, events = train_in_jax(library=True)
    summary = next(event for event in events if event["event"] == "summary")
    live, held = summary["peak_live_bytes"], summary["peak_held_bytes"]
    require(GIB // 4 < live <= held < 1.2 * live, f"{live} bytes were live, and {held} held")
    return f"{live >> 20} MiB live, {held >> 20} MiB held"


def check_example():
    _, events = run([sys.executable, "train.py"], library=True)
    leaks = [event for event in events if event["event"] == "leak"]
    require(leaks and leaks[0]["step"] == 2, f"no finding after step 2: {leaks}")
    return f"train.py:{leaks[0]['line']}"


def check_failure():
    output, events = run([sys.executable, "fill_the_card.py"], library=True)
    failures = [event for event in events if event["event"] == "oom"]
    require(len(failures) == 1, f"{len(failures)} failures were reported")
    parts, seen = failures[0]["breakdown"], failures[0]["process_list"]
    require(parts["tensors"] == int(output) * GIB and parts["free"] < 2 * GIB, f"{parts}")
    require(seen != "listed" or parts["unknown"] < GIB, f"NVML leaves much unknown: {parts}")
    return f"processes {seen}, context {parts['context'] >> 20} MiB"


def checks(steps):
    yield "the driver's contract", check_contract
    yield "gpumem doctor", check_doctor
    yield "bit-identical losses", partial(check_losses, steps)
    yield "PyTorch's allocator calls", partial(check_pytorch_cases, "cases.py", PYTORCH_CASES)
    yield "legacy IPC", check_legacy_ipc
    yield "shared tensors", partial(check_pytorch_cases, "sharing_cases.py", SHARING_CASES)
    yield "the example's leak", check_example
    yield "a failure's breakdown", check_failure
    yield "policies", check_policies
    yield "NCCL's registration", check_nccl
    yield "JAX's results", check_jax_results
    yield "JAX's memory", check_jax_memory
    yield "the driver's costs", measure_costs
    for program in SCENARIO_PROGRAMS:
        for name in run([f"./{program}"], library=False)[0].split():
            yield f"{program} {name}", partial(check_scenario, program, name)


def describe_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name, version = ctypes.create_string_buffer(128), ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetName(name, len(name), 0) != 0:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{name.value.decode()}, driver for CUDA {version.value}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="length of the training run")
    parser.add_argument("only", nargs="*", help="run the checks whose names contain one of these")
    options = parser.parse_args()
    gpu = describe_gpu()
    if gpu is None:
        print("gpu-check: there is no usable GPU here, so nothing was checked", file=sys.stderr)
        return 2
    print(gpu, flush=True)

    counts = Counter()
    for name, check in checks(options.steps):
        if options.only and not any(part in name for part in options.only):
            continue
        try:
            verdict, detail = "passed", check()
        except SkippedError as reason:
            verdict, detail = "skipped", reason
        except FailedError as reason:
            verdict, detail = "failed", reason
        counts[verdict] += 1
        print(f"{verdict:8}{name}" + (f": {detail}" if detail else ""), flush=True)
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
