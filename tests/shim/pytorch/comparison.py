"""Runs the cases of a module with the library and without it, through run_cases.py."""

import json
import os
from pathlib import Path

import pytest
from support import forks
from support.forks import PYTHON
from support.jobs import Job, simulate

RUNNER = Path(__file__).with_name("run_cases.py")
OFF = {"GPUMEM_MODE": "off"}
COMMON = {"PYTHONPATH": forks.PATHS, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class Run(Job):
    def __getitem__(self, case):
        assert self.status == 0, self.stderr
        value = self.result[case]
        if isinstance(value, dict) and "raised" in value:
            pytest.fail(f"{value['raised']}\n{self.stderr}", pytrace=False)
        if value == "not in this release" and "TORCH_PYTHON" in os.environ:
            pytest.skip(value)
        return value

    @property
    def mode(self):
        return self.events("start")[0]["mode"]


def read_run(stem):
    return Run(**vars(forks.outputs_of(stem)))


def fork_runs(folder, module, runs, *, ranks=None, strict=True, env=None):
    """Gives each run by name; under torchrun, a list with each rank's. No run may race."""
    launcher = []
    if ranks:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend"]
        launcher += ["c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    settings = {name: {"env": env, "cases": cases} for name, (env, cases) in runs.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        job = simulate(
            [PYTHON, *launcher, RUNNER, module, json.dumps(settings)],
            memory="2GiB",
            flags=["--gpus", "2", *(["--strict"] if strict else [])],
            env=COMMON | (env or {}),
            status=None,
        )
    logs = "".join(path.read_text() for path in sorted(folder.glob("*.log")))
    assert job.status == 0, job.stderr + logs
    if ranks:
        return {run: [read_run(folder / f"{run}@{rank}") for rank in range(ranks)] for run in runs}
    return {run: read_run(folder / f"{run}@0") for run in runs}


def compare(folder, module, cases, **options):
    """Gives the run with the library, and the one without."""
    runs = {"ours": ({"GPUMEM_STRICT": "1"}, cases), "stock": (OFF, cases)}
    return tuple(fork_runs(folder, module, runs, **options).values())
