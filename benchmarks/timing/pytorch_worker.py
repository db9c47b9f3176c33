"""Small PyTorch programs whose time is the host's. Usage: pytorch_worker PROGRAM [SIZE]"""

import threading
from collections.abc import Callable, Iterator

import torch

from benchmarks.timing.worker import Program, serve

MIB = 1 << 20


def block(size: float) -> torch.Tensor:
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def small_model() -> torch.nn.Module:
    layers = torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(*layers).cuda()


def eager(size: int) -> Iterator[int]:
    x = torch.empty(size // 4, device="cuda")
    while True:
        for _ in range(5000):
            x = x * 0.5
        yield 5000


def collecting() -> Iterator[int]:
    x = torch.empty(256, device="cuda")
    while True:
        for _ in range(25):
            torch.stack([x * index for index in range(200)])
        yield 5000


def inference() -> Iterator[int]:
    model, batch = small_model(), torch.empty(32, 16, device="cuda")
    with torch.no_grad():
        while True:
            for _ in range(300):
                model(batch)
            yield 300


def autograd() -> Iterator[int]:
    weight = torch.empty(256, device="cuda", requires_grad=True)
    while True:
        for _ in range(200):
            (gradient,) = torch.autograd.grad((weight * weight).sum(), weight)
            with torch.no_grad():
                weight -= 0.1 * gradient
        yield 200


def optimizer() -> Iterator[int]:
    model, batch = small_model(), torch.empty(32, 16, device="cuda")
    descent = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        for _ in range(50):
            descent.zero_grad()
            model(batch).sum().backward()
            descent.step()
        yield 50


def threads(count: int) -> Iterator[int]:
    def work() -> None:
        start.wait()
        for index in range(100):
            block(1000 * (1 + index % 50))

    start = threading.Barrier(count)
    while True:
        pool = [threading.Thread(target=work) for _ in range(count)]
        for thread in pool:
            thread.start()
        for thread in pool:
            thread.join()
        yield 100 * count


def allocation_among_holes(holes: int) -> Iterator[int]:
    """A cache has evicted two entries in three, and its next entries are too large for a hole."""
    entries = [block(1.2 * MIB) for _ in range(3 * holes)][::3]
    while True:
        entries += [block(5 * MIB) for _ in range(50)]
        yield 50


def among_holes(call: Callable[[], object], calls: int) -> Program:
    def program(holes: int) -> Iterator[int]:
        blocks = [block(6000) for _ in range(2 * holes)]
        del blocks[::2]
        while True:
            for _ in range(calls):
                call()
            yield calls

    return program


PROGRAMS: dict[str, Program] = {
    "eager": eager,
    "collecting": collecting,
    "inference": inference,
    "autograd": autograd,
    "optimizer": optimizer,
    "threads": threads,
    "allocation": allocation_among_holes,
    "memory_allocated": among_holes(torch.cuda.memory_allocated, 50),
    "memory_stats_as_nested_dict": among_holes(torch.cuda.memory_stats_as_nested_dict, 50),
    "reset_peak_memory_stats": among_holes(torch.cuda.reset_peak_memory_stats, 2000),
    "mem_get_info": among_holes(torch.cuda.mem_get_info, 1000),
    "memory_snapshot": among_holes(torch.cuda.memory_snapshot, 1),
}

if __name__ == "__main__":
    serve(PROGRAMS)
