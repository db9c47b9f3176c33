"""Whatever becomes of the log, the report and the trace, the job runs to its end."""

import json
import os
import signal
import stat
import subprocess
from pathlib import Path

import pytest
from support import jobs, reports
from support.jobs import GPUMEM, MIB

# Leaks in each step. Python ignores two signals that would end a program in C.
JOB = """
    import ctypes, os, resource, signal, sys

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()

    def steps(count, size=8 << 20):
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0) == 0
        assert cuda.cuCtxSetCurrent(handle) == 0
        for _ in range(count):
            assert cuda.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(size)) == 0
            ctypes.CDLL(None).gpumem_step()

    def limit_files(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def descriptors_of(folder):
        here = os.path.abspath(folder)
        return [n for n in range(256) if os.path.realpath(f"/proc/self/fd/{n}").startswith(here)]

    exec(sys.argv[1])
    print("finished")
"""
ALL = {"GPUMEM_LOG": "out/log", "GPUMEM_REPORT": "out/report", "GPUMEM_TRACE": "out/trace"}


def train(script, settings, prefix=(), **options):
    """With memory reserved, since `ulimit -f` holds for the simulator's pages too."""
    variables = [f"{name}={value}" for name, value in settings.items()]
    command = ["env", "GPUMEM_POLICY=reserve:256MiB", *variables, *jobs.python(JOB), script]
    job = jobs.simulate([*prefix, *command], **options)
    assert options.get("status") or job.stdout == "finished\n"
    return job


def warnings(job):
    """What each output's warning is about, and its reason."""
    lines = [line for line in job.stderr.splitlines() if line.startswith("gpumem: cannot write")]
    return sorted((line.split()[4], line[line.index("(") + 1 : line.index(")")]) for line in lines)


def one_each(reason):
    return [(output, reason) for output in ("log", "report", "trace")]


def test_the_limit_of_a_files_size_costs_one_warning_for_each_output():
    job = train("steps(1); limit_files(10); steps(11)", ALL)
    assert warnings(job) == one_each("File too large")
    assert "leak" in job.stderr
    assert reports.summary("out/report")["steps"] == reports.summary("out/trace")["steps"] == 1


def test_descriptors_that_the_program_closes_and_uses_again_stay_its_own():
    script = """
steps(1)
numbers = descriptors_of("out")
assert len(numbers) == 3
for number in numbers:
    os.dup2(os.open(f"checkpoint{number}", os.O_WRONLY | os.O_CREAT), number)
steps(11)
"""
    assert warnings(train(script, ALL)) == one_each("the program has closed its descriptor")
    assert [path.read_bytes() for path in Path().glob("checkpoint*")] == [b""] * 3


def test_a_full_disk_costs_one_warning_for_each_output():
    Path("out").mkdir()
    mount = 'mount -t tmpfs -o size=12k none out && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    job = train("steps(2000, 512)", ALL | {"GPUMEM_LOG": "/dev/full"}, prefix)
    assert warnings(job) == one_each("No space left on device")


def test_a_pipe_that_nothing_reads_costs_one_warning():
    os.mkfifo("pipe")
    job = train("steps(2)", {"GPUMEM_REPORT": "pipe", "GPUMEM_TRACE": "pipe"})
    assert warnings(job) == [
        ("report", "it is a pipe that nothing reads, or a socket"),
        ("trace", "not an ordinary file"),
    ]


@pytest.mark.parametrize(
    ("reader", "reason"), [("os.close(reader)", "Broken pipe"), ("", "its reader has stalled")]
)
def test_a_reader_that_leaves_or_stalls_costs_one_warning(reader, reason):
    os.mkfifo("pipe")
    script = f"reader = os.open('pipe', os.O_NONBLOCK); steps(1)\n{reader}\nsteps(1000, 512)"
    assert warnings(train(script, {"GPUMEM_REPORT": "pipe"})) == [("report", reason)]


def test_neither_the_command_nor_the_job_needs_standard_error():
    reader, writer = os.pipe()
    os.close(reader)
    simulate = [GPUMEM, "simulate", "--memory", "1GiB", "--allow-writes", "/", "--"]
    command = [*simulate, *jobs.python(JOB), "steps(8)"]
    assert subprocess.check_output(command, stderr=writer) == b"finished\n"
    os.close(writer)


def test_what_was_written_before_a_sigkill_is_there_and_readable():
    train("steps(8); os.kill(os.getpid(), signal.SIGKILL)", ALL, status=-signal.SIGKILL)
    log = Path("out/log").read_text()
    assert "step 2: possible leak, +8 MiB per step" in log and log.endswith("\n")
    events = [json.loads(line) for line in Path("out/report").read_text().splitlines()]
    assert [event["step"] for event in events if event["event"] == "step"] == [*range(1, 9)]
    for output in ("out/report", "out/trace"):
        summary = reports.summary(output)
        assert (reports.kinds(summary), summary["steps"]) == (["leak", "unfinished"], 8)
        assert summary["gpus"][0]["peak_live_bytes"] == 64 * MIB


def test_no_gate_passes_a_job_whose_findings_were_lost_for_a_while():
    script = "steps(1); limit_files(10); steps(11); limit_files(resource.RLIM_INFINITY)"
    job = train(script, {"GPUMEM_REPORT": ""}, flags=["--fail-on", "leak"], status=4)
    assert job.stderr.count("cannot pass findings") == 1
    assert job.stdout == "finished\n"


def test_nothing_is_created_world_writable_and_the_job_keeps_its_umask():
    job = jobs.python(JOB)
    script = """
        umask 0
        gpumem=$1; shift
        "$gpumem" simulate --memory 1GiB --stats stats --allow-writes / --allow-writes new/allowed \
            --log a/log --report b/c/ --trace d/trace -- "$@" 'steps(2); assert os.umask(0) == 0'
        "$gpumem" report b --html e/f/page.html
        "$gpumem" replay d/trace --report g/report
    """
    jobs.run(["sh", "-ec", script, "sh", GPUMEM, *job])
    created = [path for path in Path().rglob("*") if path.name != "job.py"]
    assert len(created) == 15
    assert [path for path in created if path.stat().st_mode & stat.S_IWOTH] == []


@pytest.mark.parametrize("words", ["path", "--help", "report job.jsonl"])
def test_the_command_fails_if_its_answer_is_lost(words):
    reports.save(reports.healthy())
    job = jobs.run(["sh", "-c", f'exec "$0" {words} >/dev/full', GPUMEM], status=2)
    assert job.stderr.startswith("gpumem: cannot write to") and job.stderr.count("\n") == 1


def test_a_page_beyond_the_limit_of_a_files_size_gives_an_error_and_leaves_no_draft():
    reports.save(reports.healthy())
    command = ["sh", "-c", 'ulimit -f 8; exec "$0" report job.jsonl --html job.html', GPUMEM]
    assert "cannot write 'job.html': File too large" in jobs.run(command, status=2).stderr
    assert [*Path().iterdir()] == [Path("job.jsonl")]
