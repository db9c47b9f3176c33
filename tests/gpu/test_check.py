"""The hardware check itself, rehearsed on the simulator so that time on a GPU is not wasted."""

import sys

import pytest
from support.jobs import BUILD, run, simulate


@pytest.fixture
def check(tmp_path):
    run(["cmake", "--install", BUILD, "--component", "gpu-check", "--prefix", "carried kit"])
    return [sys.executable, tmp_path / "carried kit" / "check.py"]


def test_without_a_gpu_it_fails_and_says_so(check):
    job = run(check, env={"CUDA_VISIBLE_DEVICES": ""}, status=2)
    assert "nothing was checked" in job.stderr


def test_on_the_simulator_only_the_losses_fail(check):
    # The static runtime cannot be stood in for.
    only = ["contract", "losses", "PyTorch", "example", "costs", "by_dlsym", "scenarios peers"]
    only += ["breakdown", "policies", "JAX's memory", "legacy IPC", "shared tensors"]
    job = simulate([*check, "--steps", "3", *only], flags=["--strict"], status=1)
    (failure,) = [line for line in job.stdout.splitlines() if line.startswith("failed")]
    assert "bit-identical losses: the model did not learn" in failure
    assert job.stdout.endswith("11 passed, 1 failed, 1 skipped\n")
