"""Runs the kit's programs, with the library or without it, and keeps the log of each."""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

KIT = Path(__file__).resolve().parent
LONGEST_RUN_SECONDS = 240
SKIP_STATUS = 77


class SkippedError(Exception):
    pass


class FailedError(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise FailedError(complaint)


def environment(*, library, python):
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GPUMEM_", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    }
    preloads = [path for path in env.get("LD_PRELOAD", "").split(":") if "libgpumem" not in path]
    ours = "lib/libgpumem.so" if library else ""
    env["LD_PRELOAD"] = ":".join(filter(None, [ours, *preloads]))
    if not python:  # PyTorch brings its own runtime.
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [".", env.get("LD_LIBRARY_PATH")]))
    return env


@dataclass
class Process:
    popen: subprocess.Popen
    library: bool
    log: Path  # Its standard error; the suffixes .out and .jsonl give its output and its report.
    deadline: float

    def output(self):
        return self.log.with_suffix(".out").read_text(errors="backslashreplace")

    def begin(self):
        """Closes its input, for which a job of the race waits."""
        self.popen.stdin.close()

    def finish(self):
        """Returns its output and, with the library, its report."""
        self.begin()
        timeout = max(0, min(LONGEST_RUN_SECONDS, self.deadline - time.monotonic()))
        try:
            self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()
            raise FailedError(f"still running after {timeout:.0f} s; see {self.log}") from None

        status, output = self.popen.returncode, self.output()
        if status == SKIP_STATUS:
            raise SkippedError(output.strip())
        side = "with" if self.library else "without"
        end = (output + self.log.read_text(errors="backslashreplace"))[-1500:]
        require(status == 0, f"status {status} {side} the library; {self.log} ends\n{end}")
        report = self.log.with_suffix(".jsonl")
        lines = report.read_text().splitlines() if report.exists() else []
        events = [json.loads(line) for line in lines]
        served = any(event["event"] == "start" and event["mode"] == "replace" for event in events)
        require(served == self.library, f"the arena was {'' if served else 'not '}used {side} it")
        return output, events


class Runner:
    """Starts nothing once `seconds` have passed."""

    def __init__(self, logs, seconds):
        self._logs = logs
        self._deadline = time.monotonic() + seconds
        self._numbers = itertools.count(1)

    def start(self, command, *, library, env=None):
        require(time.monotonic() < self._deadline, "not run, for lack of time")
        words = "-".join(Path(word).name for word in command if word != sys.executable)
        name = re.sub(r"[^\w-]", "_", words)[:80]
        log = self._logs / f"{next(self._numbers):03}-{name}.log"
        settings = {"GPUMEM_STRICT": "1", "GPUMEM_REPORT": str(log.with_suffix(".jsonl"))}
        usual = environment(library=library, python=sys.executable in command)
        with log.open("w") as errors, log.with_suffix(".out").open("w") as output:
            print("$", shlex.join(command), f"# {library=} {env=}", file=errors, flush=True)
            popen = subprocess.Popen(
                command,
                cwd=KIT,
                env=usual | settings | (env or {}),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
            )
        return Process(popen, library, log, self._deadline)

    def run(self, command, **options):
        return self.start(command, **options).finish()
