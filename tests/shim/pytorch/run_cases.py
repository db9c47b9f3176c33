"""Usage: run_cases.py MODULE RUNS. Runs a module's cases several times over, with other settings.

RUNS is JSON: for each run's name, its `env` and its `cases`. Each run is one of support/forks.py's
children, named NAME@RANK. It prints what each case returned or raised, as one JSON object.
"""

import faulthandler
import functools
import gc
import importlib
import json
import os
import sys
import traceback

import torch
from support import forks


def attempt(case):
    try:
        return case()
    except Exception:
        return {"raised": traceback.format_exc()}


def perform(module, cases):
    # What the simulator and PyTorch say belongs beside what the library does.
    log = os.open(os.environ["GPUMEM_LOG"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stderr.fileno())
    results = {}
    for case in cases:
        faulthandler.dump_traceback_later(240, exit=True)  # A case that hangs says where.
        results[case] = attempt(getattr(module, case))
        gc.collect()
        if torch.cuda.is_initialized():
            getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)()
            attempt(torch.cuda.empty_cache)
    print(f"\n{json.dumps(results)}")


def main():
    module = importlib.import_module(sys.argv[1])
    for run, settings in json.loads(sys.argv[2]).items():
        work = functools.partial(perform, module, settings["cases"])
        forks.fork(f"{run}@{os.environ.get('RANK', 0)}", settings["env"] | {"RUN": run}, work)


if __name__ == "__main__":
    main()
