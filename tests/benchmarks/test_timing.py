"""The timing benchmark's tables run. What they measure is no test's business."""

import sys

from support import jobs


def test_one_row_of_a_table_gets_its_times_its_ratio_and_its_control():
    options = ["driver", "--only", "400 threads", "--heats", "1", "--rounds", "2"]
    env = {"PYTHONPATH": str(jobs.ROOT)}
    job = jobs.run([sys.executable, "-m", "benchmarks.timing", *options], env=env)
    (row,) = [line for line in job.stdout.splitlines() if "cuMem" in line]
    assert "cuMemAllocAsync, 400 threads" in row
    assert row.count(" to ") == 2
