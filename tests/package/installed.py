"""What every kind of installation is put through."""

import shutil
from pathlib import Path

from support import jobs

CONSUMER = Path(__file__).parent / "consumer"


def simulate(prefix, command, **options):
    return jobs.run(
        [prefix / "bin/gpumem", "simulate", "--memory", "24GiB", "--", *command], **options
    )


def main_job(python):
    """The command that runs a copy of the example, away from the checkout."""
    shutil.copy(jobs.ROOT / "examples/train.py", "train.py")
    return [python, "train.py"]


def assert_found_the_leak(job):
    assert "step 6: loss" in job.stdout
    assert "step 2: possible leak, +64 MiB per step" in job.stderr
    assert "return self.head(hidden)" in job.stderr
    assert "held by list `outputs`" in job.stderr
    assert "no process used the library" not in job.stderr


def cmake_install(prefix, *, wrapper=(), **options):
    return jobs.run([*wrapper, "cmake", "--install", jobs.BUILD, "--prefix", prefix], **options)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}
