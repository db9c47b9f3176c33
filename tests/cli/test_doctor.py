"""`gpumem doctor`, on simulated machines that are healthy, broken or have no GPU."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import jobs, manual
from support.jobs import GPUMEM

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(autouse=True)
def _bare_python(_scratch_folder):
    """Its only packages are those that a test puts in packages/."""
    Path("python").write_text(f'#!/bin/sh\nPYTHONPATH=packages exec "{sys.executable}" -S "$@"\n')
    Path("python").chmod(0o755)


def add_package(name, source):
    Path("packages", name).mkdir(parents=True)
    Path("packages", name, "__init__.py").write_text(source)


def examine(*flags, env=None, status, gpus=1, command=GPUMEM):
    """Gives the results by subject. `env` is set past the simulation's own checks."""
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    doctor = ["env", *variables, command, "doctor", "--json", "--python", "./python", *flags]
    job = jobs.simulate(doctor, flags=["--gpus", gpus, "--strict"], status=status)
    results = {}
    for line in map(json.loads, job.stdout.splitlines()):
        assert ("remedy" in line) == (line["result"] not in ("ok", "skipped"))
        words = f"{line['result']}: {line['text']} | {line.get('remedy', '')}"
        results[line["subject"]] = "\n".join(filter(None, [results.get(line["subject"]), words]))
    return results


def test_a_healthy_machine_passes_as_the_manual_shows():
    (command,) = manual.examples("doctor.md").values()
    script = manual.in_plain_shell(command)
    job = jobs.simulate(script, flags=["--gpus", "2", "--strict"], env={"PATH": manual.PATH})
    subjects = [re.split(r"  +", line)[:2] for line in job.stdout.splitlines()[:-2]]
    expected = ["library", "settings", "driver", *["GPU 0"] * 2, *["GPU 1"] * 2]
    assert subjects == [["ok", subject] for subject in [*expected, "Python", "PyTorch", "JAX"]]
    assert "the arena served it a tensor on GPU 0" in job.stdout
    assert "the arena served it an array on GPU 0" in job.stdout
    assert job.stdout.endswith("No check failed.\n")
    assert job.stats["calls"]["cuMemCreate"] > 2 * 15
    assert job.report == []  # It leaves the job's own files alone.


def test_without_a_gpu_it_says_so_and_still_recognises_the_frameworks():
    job = jobs.run([GPUMEM, "doctor", "--python", sys.executable], env=NO_GPU, status=4)
    assert re.search(r"^absent +driver +no GPU", job.stdout, flags=re.M)
    assert job.stdout.count("is recognised; it was not tried on a GPU") == 2
    assert job.stdout.endswith(
        "There is no GPU here, so nothing was tried on one. No check failed.\n"
    )


@pytest.mark.parametrize(
    ("env", "status", "subject", "pattern"),
    [
        (NO_GPU, 4, "driver", r"absent: .*CUDA_VISIBLE_DEVICES='' \| Unset it"),
        ({"GPUSIM_DRIVER_VERSION": 12020}, 1, "driver", r"failed: .*12\.2.* \| .*555.*cuda-compat"),
        ({"GPUSIM_FAIL": "cuInit:803"}, 1, "driver", r"failed: .*MISMATCH \| .*Reboot"),
        ({"GPUSIM_FAIL": "cuInit:802"}, 1, "driver", r"failed: .* \| .*fabricmanager"),
        ({"GPUSIM_FAIL": "cuInit:crash"}, 1, "driver", r"failed: .*crashed .* starting the driver"),
        ({"GPUSIM_NO_VMM": 1}, 1, "GPU 0", r"failed: .*no virtual memory .* \| Jobs still run"),
        ({"GPUSIM_FAIL": "cuMemSetAccess:801"}, 1, "GPU 0", r"failed: .*cuMemSetAccess gave"),
        ({"GPUSIM_FAIL": "cuEventSynchronize:999"}, 1, "GPU 0", r"failed: .* \| Set GPUMEM_MODE"),
        ({"GPUSIM_FAIL": "cuDevicePrimaryCtxRetain:2"}, 1, "GPU 0", r"failed: .* \| It is full"),
    ],
)
def test_a_fault_in_the_driver_is_named_with_its_remedy(env, status, subject, pattern):
    results = examine(env=env, status=status)
    assert re.match(pattern, results[subject])
    assert results["Python"].startswith("ok")


def test_pages_that_cannot_be_shared_are_a_warning():
    results = examine(env={"GPUSIM_FAIL": "cuMemExportToShareableHandle:801"}, status=0)
    assert "warning: its pages cannot go to other processes" in results["GPU 0"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("crash", "crashed (Segmentation fault)"), ("hang", "gave no answer for 3")],
)
def test_it_goes_on_after_a_gpu_that_takes_its_process_down(fault, words):
    results = examine("--timeout", 3, env={"GPUSIM_FAIL": f"cuMemMap:{fault}"}, gpus=2, status=1)
    assert results["driver"].count("ok: ") == 1
    for gpu in ("GPU 0", "GPU 1"):
        assert words in results[gpu]
        assert "while mapping and moving pages" in results[gpu]
    assert "Python" in results


def test_frameworks_that_crash_or_hang_are_results_and_leave_no_process():
    add_package("torch", "import os; print('bad \\x1b[2J', flush=True); os.abort()")
    add_package("jax", "import os; os.system('echo $$; exec sleep 200')")
    results = examine("--timeout", 5, status=1)
    crash = "crashed (Aborted) while importing torch; its last output was: bad \x1b[2J"
    assert crash in results["PyTorch"]
    sleeper = re.search(r"no answer for 5 s while importing jax; .*: (\d+) \|", results["JAX"])[1]
    state = Path(f"/proc/{sleeper}/stat")
    assert not state.exists() or ") Z " in state.read_text()


def test_a_broken_framework_and_one_without_cuda_are_told_apart():
    add_package("torch", "raise ImportError('libcudnn.so.9: no such file')")
    add_package("jax", "__version__ = '0.7'")
    results = examine(status=1)
    assert results["PyTorch"].startswith("failed: ImportError: libcudnn.so.9")
    assert results["JAX"].startswith("warning: 0.7 has no plugin for CUDA")


def add_allocator_of_pytorch(*, stripped):
    """A torch package that has the real allocator's library, and nothing else."""
    libraries = Path(find_spec("torch").origin).with_name("lib")
    library = libraries / "libc10_cuda.so"
    if stripped:
        subprocess.run(["strip", "-o", library.name, library], check=True)
        library = Path(library.name).resolve()
    add_package(
        "torch",
        f"import ctypes; ctypes.CDLL({str(libraries / 'libc10.so')!r})\n"
        f"ctypes.CDLL({str(library)!r})\n"
        "__version__ = '2.99'\nclass version: cuda = '13.0'",
    )


def test_it_is_the_allocator_that_is_recognised_and_not_the_version():
    add_allocator_of_pytorch(stripped=False)
    assert examine(env=NO_GPU, status=4)["PyTorch"].startswith("ok: 2.99 is recognised")


def test_an_allocator_that_the_library_would_refuse_fails_with_its_reason():
    add_allocator_of_pytorch(stripped=True)
    assert "it has no symbol table" in examine(env=NO_GPU, status=1)["PyTorch"]


def test_another_backend_fails_and_its_variable_is_named():
    add_allocator_of_pytorch(stripped=False)
    env = NO_GPU | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert "out of PYTORCH_CUDA_ALLOC_CONF" in examine(env=env, status=1)["PyTorch"]


def test_a_jax_plugin_with_another_interface_fails():
    add_package("jax", "__version__ = '9.0'")
    plugin = Path("packages/jax_plugins/xla_cuda99/xla_cuda_plugin.so")
    plugin.parent.mkdir(parents=True)
    Path("plugin.c").write_text(
        "long table[5] = {40, 0, 24, 0, 7}; void* GetPjrtApi() { return table; }"
    )
    jobs.run(["cc", "-shared", "-fPIC", "-o", plugin, "plugin.c"])
    assert "has version 7 of its interface" in examine(env=NO_GPU, status=1)["JAX"]


def test_what_makes_the_library_step_aside_is_a_warning():
    Path("python").write_text(f'#!/bin/sh\nPYTHONPATH=packages exec "{sys.executable}" "$@"\n')
    add_package("torch", "__version__ = '2.9+cpu'\nclass version: cuda = None")
    results = examine(env={"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc"}, status=0)
    assert re.match("warning: .*keeps its own allocator, since XLA_PYTHON", results["JAX"])
    assert results["PyTorch"].startswith("warning: 2.9+cpu is built without CUDA")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("#!/bin/sh\necho broken >&2; exit 3", "ended with status 3 while starting ./python"),
        (f'#!/bin/sh\nLD_PRELOAD= exec "{sys.executable}" -S "$@"', "did not load the library"),
    ],
)
def test_a_python_that_cannot_be_used_fails(script, words):
    Path("python").write_text(script)
    assert words in examine(status=1)["Python"]


def test_every_bad_setting_is_listed():
    env = {"GPUMEM_LIMIT": "20", "GPUMEM_MODE": "fast", "GPUMEM_POLCY": "grow"}
    env |= {"GPUMEM_LOG": "python/log", "GPUMEM_TRACE": "new/folder/"}
    results = examine(env=env, status=1)
    assert sorted(re.findall(r"(\w+): (GPUMEM_\w+)", results["settings"])) == [
        ("failed", "GPUMEM_LIMIT"),
        ("failed", "GPUMEM_MODE"),
        ("warning", "GPUMEM_LOG"),
        ("warning", "GPUMEM_POLCY"),
    ]
    assert results["Python"].startswith("ok")
    assert list(Path().iterdir()) == [Path("python")]


def test_a_missing_library_fails_and_the_driver_is_still_checked():
    Path("bin").mkdir()
    shutil.copy(GPUMEM, "bin")
    results = examine(command="bin/gpumem", status=1)
    assert [results[part].split(":")[0] for part in ("library", "GPU 0", "Python")] == [
        "failed",
        "ok",
        "skipped",
    ]


@pytest.mark.parametrize("flags", [["--python", "nothing"], ["--timeout", "0"], ["--", "x"]])
def test_bad_usage_checks_nothing(flags):
    assert jobs.run([GPUMEM, "doctor", *flags], status=2).stdout == ""


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_it_is_refused_and_never_the_users(no_color, coloured):
    screen, terminal = pty.openpty()
    env = NO_GPU | {"NO_COLOR": no_color, "TERM": "xterm", "GPUMEM_IGNORE": "\x1b[2J"}
    subprocess.run(
        [GPUMEM, "doctor", "--python", "./python"], stdout=terminal, env=env, check=False
    )
    os.close(terminal)
    shown = b""
    while b"No check failed" not in shown:
        shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert (b"\x1b[" in shown) == coloured
    assert b"GPUMEM_IGNORE=\\x1b[2J" in shown
