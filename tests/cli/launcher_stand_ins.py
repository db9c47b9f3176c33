"""Stands in for the launcher named by the first argument, in the ways that docs/clusters.md uses.

A process on another node or in a container gets none of the caller's variables, except for those
that the real tool passes on. It keeps the simulator, as it would find a GPU there.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

SIMULATOR = os.environ["LD_PRELOAD"]
ELSEWHERE = {
    name: value for name, value in os.environ.items() if name == "PATH" or name.startswith("GPUSIM")
}


def parse(*options, then=()):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in options:
        parser.add_argument(option, action="store_true" if option == "--nv" else "append")
    for name in then:
        parser.add_argument(name)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args()


def start(command, env):
    preload = ":".join(filter(None, [env.get("LD_PRELOAD"), SIMULATOR]))
    subprocess.run(command, env=env | {"LD_PRELOAD": preload}, check=True)


def srun():
    """srun(1): tasks get the caller's whole environment."""
    given = parse("--ntasks")
    for task in range(int(given.ntasks[0])):
        ids = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_PROCID": str(task)}
        start(given.command, {**os.environ, **ids, "LD_PRELOAD": ""})


def deepspeed():
    """launcher/runner.py exports the file's lines, and launcher/launch.py sets the ranks."""
    given = parse("--hostfile")
    exports = dict(line.split("=", 1) for line in Path(".deepspeed_env").read_text().splitlines())
    for rank, _host in enumerate(Path(given.hostfile[0]).read_text().splitlines()):
        ranks = {"RANK": str(rank), "LOCAL_RANK": "0", "MASTER_PORT": "29500"}
        start([sys.executable, "-u", *given.command, "--local_rank=0"], ELSEWHERE | exports | ranks)


def contain(command, mounts, variables):
    """A mount is imitated by putting the outer path for the inner one."""
    outer = {inner: source for source, inner, *_ in (mount.split(":") for mount in mounts)}
    env = dict(variable.split("=", 1) for variable in variables)
    start(command, ELSEWHERE | {name: outer.get(value, value) for name, value in env.items()})


def docker():
    assert sys.argv.pop(1) == "run"
    given = parse("--gpus", "-v", "-e", then=["image"])
    assert given.gpus == ["all"]
    contain(given.command, given.v, given.e)


def apptainer():
    assert sys.argv.pop(1) == "exec"
    given = parse("--nv", "--bind", "--env", then=["image"])
    assert given.nv
    contain(given.command, given.bind, given.env)


def kubelet():
    """Runs a pod's only container, from standard input: `command`, then `args`, with no shell."""
    import yaml

    (container,) = yaml.safe_load(sys.stdin)["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] > 0
    contain(container["command"] + container["args"], [], [])


globals()[sys.argv.pop(1)]()
