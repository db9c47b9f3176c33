"""Programs whose requests come from PyTorch's own modules, optimizers and queues."""

from multiprocessing.queues import SimpleQueue

import torch
import torch.multiprocessing

from benchmarks.programs.program import Device
from benchmarks.units import KIB, MIB


def train_with_empty_cache(gpu: Device) -> None:
    gpu.start()
    model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, device="cuda") for _ in range(12)])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(40):
        model(torch.empty(8192, 2048, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        gpu.empty_cache()


def _receive(batches: "SimpleQueue[object]", receipts: "SimpleQueue[None]") -> None:
    while (batch := batches.get()) is not None:
        del batch
        receipts.put(None)


def send_batches(gpu: Device) -> None:
    # The receiver is forked before CUDA starts, which saves importing PyTorch again.
    context = torch.multiprocessing.get_context("fork")
    batches, receipts = context.SimpleQueue(), context.SimpleQueue()
    receiver = context.Process(target=_receive, args=(batches, receipts))
    receiver.start()
    try:
        gpu.start()
        for _ in range(100):
            batches.put([gpu.allocate(size) for size in [16 * KIB] * 20 + [150 * MIB]])
            receipts.get()
    finally:
        batches.put(None)
        receiver.join()
