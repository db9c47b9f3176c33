"""One job of the race. Prints its times and its peak memory, as JSON.

It imports everything, says "ready", and touches the GPU only once its input is closed. So several
can be started at once and then take turns.
"""

import contextlib
import json
import random
import sys
import time

import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from benchmarks.workloads import WORKLOADS, Size
from benchmarks.workloads.models import LLAMA_1B, host_tokens, llama


class EnoughError(Exception):
    pass


class StopAt(StoppingCriteria):
    """Ends a request without a value from the device, which a simulated one cannot give."""

    def __init__(self, length):
        self.length = length

    def __call__(self, tokens, scores, **_):
        if tokens.shape[1] >= self.length:
            raise EnoughError
        return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)


def generate(size, shapes):
    """A step is a request: 32 prompts of one length, and 64 new tokens for each."""
    model = llama(LLAMA_1B, size, torch.bfloat16).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0, use_cache=True)
    while True:
        length = shapes.randrange(*size.pick((128, 1024), (8, 32)))
        stop = StoppingCriteriaList([StopAt(length + size.pick(64, 4))])
        with contextlib.suppress(EnoughError):
            prompts = host_tokens(model, 32, length).cuda()
            model.generate(prompts, max_new_tokens=100, stopping_criteria=stop)
        yield


# Each loop, and its steps.
JOBS = {
    "fixed": (WORKLOADS["llama-1b"].load(), 16),
    "varying": (WORKLOADS["varying-lengths"].load(), 40),
    "generate": (generate, 8),
}


def main(job, size):
    make_loop, steps = JOBS[job]
    print("ready", flush=True)
    sys.stdin.read()

    torch.manual_seed(0)
    torch.cuda.synchronize()  # Makes the context.
    loop = make_loop(Size(size), random.Random(0))
    halves = []
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(steps // 2):
            next(loop)
        torch.cuda.synchronize()
        halves.append(time.perf_counter() - start)
    free, total = torch.cuda.mem_get_info()
    stats = torch.cuda.memory_stats()
    figures = {
        "first_half_s": halves[0],
        "step_ms": halves[1] / (steps // 2) * 1000,
        "live": stats["requested_bytes.all.peak"],
        "held": stats["reserved_bytes.all.peak"],
        "outside": total - free - stats["reserved_bytes.all.current"],
    }
    print(json.dumps(figures))
    # PyTorch's backward thread needs the GIL once more, and aborts if Python is shutting down.
    time.sleep(0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
