"""What every kind of installation is put through."""

import shutil
from pathlib import Path

from support import jobs, manual

CONSUMER = Path(__file__).parent / "consumer"


def simulate(prefix, command, **options):
    return jobs.run(
        [prefix / "bin/gpumem", "simulate", "--memory", "24GiB", "--", *command], **options
    )


def documented_lines(heading):
    """The commands under a heading of the manual, with what they need in the current folder."""
    shutil.copy(jobs.ROOT / "examples/train.py", "train.py")
    Path("build").symlink_to(jobs.BUILD)
    return manual.examples("install.md")[heading].splitlines()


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
