"""Python's collector frees tensors, and their finalizers allocate, inside each of the library's
callbacks. Prints what was seen, as JSON."""

import collections
import contextlib
import gc
import json
import os
import sys
import threading
import time

import gpumem
import torch

MIB = 1 << 20
MOST_TENSORS_IN_A_PLACE = 200
finalized_in = collections.Counter()
littering = True


class Litter:
    """Only the collector can free it, and its finalizer leaves another."""

    def __init__(self, with_tensor=True):
        self.cycle = self
        self.tensor = torch.empty(4096, device="cuda") if with_tensor else None

    def __del__(self):
        frame = sys._getframe().f_back or sys._getframe()
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        place = file if file.startswith("<gpumem") else "observer" if function == "observer" else ""
        if self.tensor is not None:
            finalized_in[place] += 1
        if littering:
            Litter(with_tensor=finalized_in[place] < MOST_TENSORS_IN_A_PLACE)


def observer(*_):
    Litter()
    gc.collect()
    torch.cuda.memory_stats()
    gpumem.explain()


def allocate_until(stop):
    while not stop.wait(0.01):
        torch.empty(4096, device="cuda")


def main():
    global littering
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(observer)
    model = torch.nn.Linear(1024, 1024, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=32)
    gc.freeze()
    before = torch.cuda.memory_stats()["allocation.all.current"]

    stop = threading.Event()
    thread = threading.Thread(target=allocate_until, args=[stop])
    thread.start()
    Litter()
    gc.set_threshold(1, 1000, 1000)
    kept = []
    for step in range(6):
        kept.append(model(torch.empty(8192, 1024, device="cuda")))  # Starts a search for holders.
        kept[-1].sum().backward()
        optimizer.step()
        if step == 3:
            stop.set()
            torch.cuda.memory_snapshot()
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(4096 * MIB, device="cuda")
            if (child := os.fork()) == 0:
                littering = False
                gc.collect()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    thread.join()

    littering = False
    del kept
    optimizer.zero_grad()
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    left = torch.cuda.memory_stats()["allocation.all.current"] - before
    agree = gpumem.stats()["devices"][0]["live_bytes"] == torch.cuda.memory_allocated()
    print(json.dumps({"finalized_in": sorted(+finalized_in), "left": left, "agree": agree}))
    Litter()  # For the collection as Python shuts down.
    time.sleep(0.2)  # For the backward thread; see jobs.python.


main()
