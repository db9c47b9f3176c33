"""A long job holds no more at its end than early on. SOAK_STEPS sets its length."""

import json
import os
from pathlib import Path

import pytest
from support import jobs
from support.jobs import MIB, PROGRAMS
from support.preloads import preloading

STEPS = int(os.environ.get("SOAK_STEPS", "20000"))
# How far the highest of the last samples may lie above the highest of the early ones. Mappings,
# handles and events vary with the sizes in use.
SLACK = {
    "heap": 32 << 10,
    "resident": 2 * MIB,
    "addresses": 0,
    "mappings": 32,  # A page that has moved has two for a while.
    "handles": 8,
    "events": 4,
    "host mappings": 4,
    "descriptors": 2,  # The sharing thread closes its own a little later.
    "threads": 0,
}


def soak(shapes):
    program = preloading([PROGRAMS / "libgpumem_metered.so"], [PROGRAMS / "soak", STEPS, shapes])
    # The command would otherwise collect every step for its answer.
    program = ["env", "-u", "LIBGPUMEM_VERDICTS", *program]
    env = {"GPUMEM_REPORT": "soak.jsonl", "GPUMEM_TRACE": "soak.trace", "GPUMEM_LOG": "soak.log"}
    job = jobs.simulate(program, memory="2GiB", env=env, timeout=300 + STEPS // 500)
    Path("samples.jsonl").write_text(job.stdout)
    return [json.loads(line) for line in job.stdout.splitlines()]


@pytest.mark.parametrize("shapes", ["varying", "repeating"])
def test_nothing_grows(shapes):
    samples = soak(shapes)
    assert samples[-1]["step"] == STEPS
    growth = {}
    for name, slack in SLACK.items():
        early, late = (max(s[name] for s in part) for part in (samples[10:40], samples[70:]))
        print(f"{shapes}: {name}: {early} early, {late} late")
        assert early > 0
        if late > early + slack:
            growth[name] = late - early
    assert growth == {}
