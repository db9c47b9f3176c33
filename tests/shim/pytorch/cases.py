"""Uses of PyTorch's allocator. Prints what each named case saw, as one JSON object.

They share a process, since importing PyTorch takes seconds. Each starts with an empty cache.
"""

import ctypes
import gc
import json
import os
import sys
import threading

import torch

MIB = 1 << 20


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def figures():
    cuda = torch.cuda
    return {
        "allocated": cuda.memory_allocated(),
        "peak_allocated": cuda.max_memory_allocated(),
        "reserved": cuda.memory_reserved(),
        "peak_reserved": cuda.max_memory_reserved(),
    }


def native_blocks():
    """Where the native allocator's live blocks start."""
    return {
        piece["address"]
        for segment in torch.cuda.memory_snapshot()
        if not segment["is_expandable"]  # As the arena's are.
        for piece in segment["blocks"]
        if piece["state"] == "active_allocated"
    }


def first_allocation_on_a_new_thread():
    seen = []
    worker = threading.Thread(target=lambda: seen.append(torch.arange(4).cuda().tolist()))
    worker.start()
    worker.join()
    return seen


def tensors():
    values = torch.arange(1000)
    copies = [values.cuda() for _ in range(3)]
    return {
        "round_trip": all(torch.equal(copy.cpu(), values) for copy in copies),
        "native": len(native_blocks()),
        "empty_is_null": block(0).data_ptr() == 0,
    }


def statistics():
    kept, dropped = block(1000), block(100 * MIB)
    both = figures()
    del dropped
    one = figures()
    torch.cuda.empty_cache()
    emptied = figures()
    torch.cuda.reset_peak_memory_stats()
    free, total = torch.cuda.mem_get_info()
    stats = torch.cuda.memory_stats()
    return {
        "both": both,
        "one": one,
        "emptied": emptied,
        "reset": figures(),
        "unexplained": total - free - torch.cuda.memory_reserved(),
        "requested": stats["requested_bytes.all.current"],
        "count": stats["allocation.all.current"],
        "accelerator": torch.accelerator.memory_allocated(),
        "kept": kept.numel(),
    }


def raw_blocks():
    pointer = torch.cuda.caching_allocator_alloc(5000, stream=torch.cuda.Stream())
    seen = {"allocated": torch.cuda.memory_allocated(), "native": pointer in native_blocks()}
    torch.cuda.caching_allocator_delete(pointer)
    seen["after"] = torch.cuda.memory_allocated()
    try:
        torch.cuda.caching_allocator_delete(pointer)
    except RuntimeError as error:
        seen["double_free"] = "invalid device pointer" in str(error)
    return seen


def fragmentation():
    """Half the card is free, in pieces that live blocks keep apart."""
    block(1536 * MIB)
    pieces = [block(128 * MIB) for _ in range(12)]
    del pieces[::2]
    try:
        return block(1024 * MIB).numel() // MIB
    except torch.OutOfMemoryError:
        return "out of memory"


def out_of_memory():
    kept = block(1536 * MIB)
    try:
        block(1024 * MIB)
    except torch.OutOfMemoryError as error:
        return {
            "message": str(error),
            "count": torch.cuda.memory_stats()["num_ooms"],
            "next_fits": block(256 * MIB).numel() + kept.numel(),
        }
    return None


def copy_on_a_side_stream(record):
    """Reads a block on a second stream, frees it, and overwrites whatever comes next."""
    side = torch.cuda.Stream()
    source = torch.full((MIB,), 1, dtype=torch.uint8).cuda()
    target = block(MIB)
    overwrite = torch.full((MIB,), 2, dtype=torch.uint8).cuda()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        target.copy_(source)
    if record:
        source.record_stream(side)
    address = source.data_ptr()
    del source
    reused = block(MIB).copy_(overwrite)
    torch.cuda.synchronize()
    return {"reused_at_once": reused.data_ptr() == address, "read": target.cpu().unique().tolist()}


def record_stream():
    return copy_on_a_side_stream(record=True)


def forgotten_record_stream():
    return copy_on_a_side_stream(record=False)


def private_pool():
    pool = torch.cuda.MemPool()
    before = block(MIB)
    with torch.cuda.use_mem_pool(pool):
        inside = block(4 * MIB)
        shared = copy_on_a_side_stream(record=True)
    after = block(MIB)
    native = native_blocks()
    return {
        "native": [tensor.data_ptr() in native for tensor in (before, inside, after)],
        "allocated": torch.cuda.memory_allocated(),
        "shared": shared,
    }


def pools_and_the_arena_share_the_card():
    block(1536 * MIB)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(1536 * MIB)
    del pool
    return block(1536 * MIB).numel() // MIB


def graph():
    source, target = torch.arange(8).cuda(), torch.zeros(8, dtype=torch.long).cuda()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        between = source.clone()
        target.copy_(between)
    captured.replay()
    return {"native": between.data_ptr() in native_blocks(), "copied": target.tolist()}


def two_devices():
    values = torch.arange(1000)
    moved = values.to("cuda:0").to("cuda:1")
    return {
        "round_trip": torch.equal(moved.to("cuda:0").cpu(), values),
        "allocated": [torch.cuda.memory_allocated(device) for device in (0, 1)],
    }


def pointer_queries():
    """What NCCL and UCX ask before they register a tensor. Without gpumem, of its segment."""
    driver = ctypes.CDLL("libcuda.so.1")
    context_of, sync_memops, buffer_id, range_start, range_size = 1, 6, 7, 11, 12

    def ask(attribute, address):
        value = ctypes.c_uint64()
        code = driver.cuPointerGetAttribute(
            ctypes.byref(value), attribute, ctypes.c_void_p(address)
        )
        assert code == 0, code
        return value.value

    tensors = [block(size) for size in (1000, 100 * MIB)]
    context, seen = ctypes.c_void_p(), []
    driver.cuCtxGetCurrent(ctypes.byref(context))
    for tensor in tensors:
        first, last = tensor.data_ptr(), tensor[-1:].data_ptr()
        start, pointer = ask(range_start, last), ctypes.c_void_p(first)
        seen += [
            start <= first and last < start + ask(range_size, last),
            ask(buffer_id, first) == ask(buffer_id, last),
            ask(context_of, last) == context.value,
            driver.cuMemRetainAllocationHandle(ctypes.byref(ctypes.c_uint64()), pointer) != 0,
            driver.cuPointerSetAttribute(ctypes.byref(ctypes.c_uint(0)), sync_memops, pointer) == 0,
        ]
    del tensor, tensors
    return [*seen, ask(context_of, first) == context.value]


def forked_child():
    tensor = block(MIB)
    child = os.fork()
    if child == 0:
        del tensor
        os._exit(0)
    return os.waitpid(child, 0)[1]


if __name__ == "__main__":
    results = {}
    for name in sys.argv[1:]:
        results[name] = globals()[name]()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    print(json.dumps(results))
