"""Tensors that cross between processes through torch.multiprocessing.

As a program, it prints what each named case saw, as one JSON object.
"""

import ctypes
import gc
import json
import sys

import torch
from torch import multiprocessing
from torch.utils import data

MIB = 1 << 20
MISSING = "not in this release"

kept = []  # In the consumer.


class Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def consume(requests, answers):
    while True:
        function, arguments = requests.get()
        try:
            answer = function(*arguments)
        except Exception as error:
            answer = error
        del arguments
        answers.put(answer)
        del answer


class Consumer:
    """It is forked before CUDA starts, which spares it the import of PyTorch."""

    requests = answers = None

    def __call__(self, function, *arguments):
        if self.requests is None:
            context = multiprocessing.get_context("fork")
            self.requests, self.answers = context.SimpleQueue(), context.Queue()
            context.Process(target=consume, args=(self.requests, self.answers), daemon=True).start()
        self.requests.put((function, arguments))
        answer = self.answers.get(timeout=200)
        if isinstance(answer, Exception):
            raise answer
        return answer


consumer = Consumer()


def start_the_consumer():
    """The first case."""
    return consumer(torch.cuda.is_initialized)


def keep(*tensors):
    kept.extend(tensors)


def read_kept():
    # A strided copy would be a kernel, and be skipped.
    def on_host(tensor):
        whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        whole = whole.set_(tensor.untyped_storage()).cpu()
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return [on_host(tensor).flatten()[-4:].tolist() for tensor in kept]


def overwrite(tensor, first):
    tensor.copy_(torch.arange(first, first + tensor.numel()))
    torch.cuda.synchronize(tensor.device)


def drop_kept():
    kept.clear()
    gc.collect()


def read_and_drop(*tensors):
    consumer(keep, *tensors)
    values = consumer(read_kept)
    consumer(drop_kept)
    return values


def writes_cross_both_ways():
    neighbours = [torch.full((100,), value).cuda() for value in (1, 2)]
    shared = torch.arange(100).cuda()
    neighbours.append(torch.full((100,), 3).cuda())
    consumer(keep, shared)
    seen = consumer(read_kept)
    overwrite(shared, 100)
    seen += consumer(read_kept)
    consumer(overwrite, shared, 200)
    consumer(drop_kept)
    return [seen, shared[-1].item(), [set(tensor.tolist()).pop() for tensor in neighbours]]


def storages_of_kept():
    return len({tensor.untyped_storage().data_ptr() for tensor in kept})


def views_keep_their_offsets_and_their_storage():
    large = torch.arange(3 * MIB).cuda()
    views = large[5:9], large[-2 * MIB :: 2], large.view(-1, 4).t(), large[:0]
    consumer(keep, *views)
    return [consumer(storages_of_kept), read_and_drop()]


def a_models_parameters():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(100)))
    expected = [parameter.flatten()[-4:].tolist() for parameter in model.parameters()]
    return read_and_drop(*model.cuda().share_memory().parameters()) == expected


def a_dropped_tensor_lives_until_the_consumer_drops_it():
    torch.cuda.ipc_collect()
    before = torch.cuda.memory_allocated()
    consumer(keep, torch.arange(2 * MIB).cuda())
    torch.cuda.empty_cache()
    torch.zeros(2 * MIB, dtype=torch.long).cuda()
    seen = [torch.cuda.memory_allocated() - before, read_and_drop()]
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return [*seen, torch.cuda.memory_allocated() - before, torch.cuda.memory_reserved()]


def the_next_tensor_takes_the_place_of_one_that_both_have_dropped():
    seen = []
    for size in (64 * MIB, 1200 * MIB):  # Two of the second do not fit.
        consumer(keep, torch.empty(size, dtype=torch.uint8, device="cuda"))
        consumer(drop_kept)
        torch.empty(size, dtype=torch.uint8, device="cuda")
        seen.append(torch.cuda.memory_reserved() // MIB)
        torch.cuda.empty_cache()
    return seen


def open_and_keep(handle):
    address = ctypes.c_uint64()
    opened = ctypes.byref(address), Handle.from_buffer_copy(handle), 1
    assert ctypes.CDLL("libcuda.so.1").cuIpcOpenMemHandle_v2(*opened) == 0
    kept.append(address)


def close_kept():
    while kept:
        assert ctypes.CDLL("libcuda.so.1").cuIpcCloseMemHandle(kept.pop()) == 0


def a_tensor_whose_handle_stays_open_is_reused_and_reserved():
    addresses = set()
    for _ in range(3):
        tensor, handle = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda"), Handle()
        address = ctypes.c_uint64(tensor.data_ptr())
        assert ctypes.CDLL("libcuda.so.1").cuIpcGetMemHandle(ctypes.byref(handle), address) == 0
        consumer(open_and_keep, bytes(handle))
        addresses.add(address.value)
        del tensor
    seen = [len(addresses), torch.cuda.memory_reserved() // MIB]
    consumer(close_kept)
    torch.cuda.empty_cache()
    return seen


def pending_work_is_ordered_by_the_event():
    source = torch.arange(8).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        return read_and_drop(source.cuda(non_blocking=True))


def copy_to_first_device(tensor):
    return [str(tensor.device), tensor.to("cuda:0").tolist()]


def on_another_device():
    return consumer(copy_to_first_device, torch.arange(4).to("cuda:1"))


def from_a_private_pool():
    if not hasattr(torch.cuda, "use_mem_pool"):
        return MISSING
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.arange(8).cuda()
    values = read_and_drop(tensor)
    del tensor
    torch.cuda.ipc_collect()
    return values


def clone(tensor):
    return tensor.clone()


def the_consumer_answers_with_a_tensor():
    return consumer(clone, torch.arange(4).cuda()).tolist()


class Rows(data.Dataset):
    def __init__(self):
        self.table = torch.arange(12).view(3, 4).cuda()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        row = self.table[index].clone()
        if index == 2:
            del self.table  # PyTorch counts only the references that a process drops itself.
        return row


def a_spawned_loader_takes_and_returns_tensors():
    loader = data.DataLoader(
        Rows(), batch_size=None, num_workers=1, multiprocessing_context="spawn"
    )
    return [(row.is_cuda, row.tolist()) for row in loader]


def collect():
    torch.cuda.ipc_collect()
    return torch.cuda.memory_allocated()


def nothing_is_left():
    """The last case."""
    return [consumer(collect), collect()]


if __name__ == "__main__":
    print(json.dumps({name: globals()[name]() for name in sys.argv[1:]}))
