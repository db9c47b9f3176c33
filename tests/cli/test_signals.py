"""Under `gpumem run`, a job gets each signal as it would alone: once."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import jobs

# Prints the name of each signal that it gets. Real-time signals queue, so none hides another.
LISTENER = """
import os, signal, sys
signals = signal.valid_signals() - {signal.SIGCONT}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
if "apart" in sys.argv:
    os.setpgid(0, 0)
print(os.getpid(), flush=True)
while True:
    print(int(signal.sigwait(signals)), flush=True)
"""
COMMAND = [jobs.GPUMEM, "run", "--mode", "off", "--", sys.executable, "-c", LISTENER]
# Of all that are pending, this is taken last.
LAST = signal.SIGRTMAX


@pytest.fixture(autouse=True)
def _temporary_files_stay_here(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


class Listener:
    def __init__(self, process):
        self.process = process
        self.pid = int(process.stdout.readline())

    def next(self):
        return int(self.process.stdout.readline())

    def rest(self):
        """What else it gets, by the time that gpumem has dealt with every signal so far."""
        self.process.send_signal(LAST)
        return list(iter(self.next, LAST))

    def family(self):
        pid = self.process.pid
        return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


@contextlib.contextmanager
def listening(*arguments, launcher=(), **options):
    options = options or {"process_group": 0}
    command = [*launcher, *COMMAND, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            yield Listener(process)
        finally:
            process.kill()


def state_becomes(pid, wanted):
    for _ in range(6000):
        if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == wanted:
            return True
        time.sleep(0.01)
    return False


def test_a_signal_to_gpumem_alone_is_forwarded():
    names = "HUP INT QUIT ABRT USR1 USR2 PIPE ALRM TERM URG XCPU WINCH PWR RTMIN"
    with listening() as job:
        for name in names.split():
            job.process.send_signal(getattr(signal, f"SIG{name}"))
            assert job.next() == getattr(signal, f"SIG{name}")
        assert job.rest() == []


def test_a_signal_to_the_group_comes_once_and_hides_no_later_one():
    with listening() as job:
        for number in (signal.SIGTERM, signal.SIGRTMIN):
            os.killpg(job.process.pid, number)
            assert [job.next(), *job.rest()] == [number]
            job.process.send_signal(number)
            assert [job.next(), *job.rest()] == [number]


def test_a_signal_to_each_process_comes_once():
    with listening() as job:
        for pid in reversed(job.family()):
            os.kill(pid, signal.SIGRTMIN)
        assert job.rest() == [signal.SIGRTMIN]


def test_a_job_that_left_the_group_still_gets_the_groups_signal():
    with listening("apart") as job:
        os.killpg(job.process.pid, signal.SIGRTMIN)
        assert job.rest() == [signal.SIGRTMIN]


def test_a_search_for_gpumem_finds_only_the_process_that_forwards():
    with listening() as job:
        job.rest()
        named = [
            pid
            for pid in job.family()
            if any(
                "gpumem" in Path(f"/proc/{pid}/{file}").read_text() for file in ("comm", "cmdline")
            )
            and pid != job.pid
        ]
        assert named == [job.process.pid]


def test_signals_are_forwarded_after_the_witness_is_killed():
    with listening() as job:
        [witness] = set(job.family()) - {job.process.pid, job.pid}
        os.kill(witness, signal.SIGKILL)
        job.process.send_signal(signal.SIGTERM)
        assert job.rest() == [signal.SIGTERM]


def test_control_c_comes_once_and_a_hang_up_comes():
    master, terminal = pty.openpty()
    with listening(launcher=["setsid", "--ctty"], stdin=terminal) as job:
        os.close(terminal)
        os.write(master, b"\x03")
        assert [job.next(), *job.rest()] == [signal.SIGINT]
        os.close(master)
        assert job.next() == signal.SIGHUP


def test_stopping_and_continuing_gpumem_does_the_same_to_the_job():
    command = ["env", "--default-signal=TSTP", *COMMAND[:5], "sh", "-c", "echo $$; exec cat"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "process_group": 0}
    with subprocess.Popen(command, **options) as process:
        try:
            job = Listener(process)
            for number, state in ((signal.SIGTSTP, "T"), (signal.SIGCONT, "S")):
                process.send_signal(number)
                assert state_becomes(job.pid, state)
                assert state_becomes(process.pid, state)
        finally:
            process.kill()


def test_the_job_inherits_what_is_ignored_and_blocked_and_no_descriptor():
    launcher = ["env", "--default-signal", "--ignore-signal=HUP,CHLD", "--block-signal=USR2"]
    for look in (["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]):
        assert (
            jobs.run([*launcher, *COMMAND[:5], *look]).stdout == jobs.run([*launcher, *look]).stdout
        )
