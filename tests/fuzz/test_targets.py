"""Each fuzz target's properties hold on its seeds, and on the inputs that once broke them."""

from pathlib import Path

import pytest
from fuzz import seeds
from support import jobs


@pytest.mark.parametrize("target", seeds.SEEDS)
def test_a_target_passes_its_seeds_and_findings(target):
    seeds.write_seeds(target, Path())
    inputs = [*Path().iterdir(), *Path(__file__).parent.glob(f"findings/{target}/*")]
    job = jobs.run([jobs.PROGRAMS / "run_fuzz_inputs", target, *inputs])
    assert job.stderr.splitlines() == [str(path) for path in inputs]
