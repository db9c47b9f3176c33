"""An all-reduce in a graph, for which NCCL tries to register the tensor. Prints its extremes."""

import json
import sys
import tempfile

import torch
import torch.distributed as dist

RANKS = 2
ELEMENTS = 50_000_000  # Several of the arena's pages.


def all_reduce(rank, folder):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=RANKS)
    tensor = torch.zeros(ELEMENTS, device="cuda")
    dist.all_reduce(tensor)  # Connects the ranks, which a capture cannot.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    tensor.fill_(rank + 1)
    graph.replay()
    extremes = [value.item() for value in tensor.aminmax()]
    if rank == 0:
        print(json.dumps(extremes))
    graph.reset()  # NCCL waits for its graphs to go.
    dist.destroy_process_group()


if __name__ == "__main__":
    if torch.cuda.device_count() < RANKS:
        print("needs two GPUs")
        sys.exit(77)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(all_reduce, (folder,), nprocs=RANKS)
