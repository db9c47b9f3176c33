"""PyTorch's features that lean on its allocator: graphs, pools, the compiler, loaders, copies."""

import ctypes
import os
import time
from contextlib import contextmanager

import torch
import torch._inductor.compile_fx  # Slow, so before the forks.
import torch.cuda.comm
from cases import MIB, block
from torch import nn
from torch.utils import data, dlpack

MISSING = "not in this release"


@contextmanager
def capture(graph, **options):
    """As torch.cuda.graph, which would empty the cache first."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(**options)
        try:
            yield
        finally:
            graph.capture_end()


def tensors_freed_during_a_capture():
    source, target = torch.arange(8).cuda(), torch.zeros(8, dtype=torch.long).cuda()
    before = torch.cuda.memory_allocated()
    plain, shared, marked = block(300 * MIB), block(300 * MIB), block(MIB)
    shared.record_stream(torch.cuda.Stream())
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        marked.record_stream(torch.cuda.current_stream())
        del plain, shared, marked
        target.copy_(source.clone())
    graph.replay()
    copied = target.tolist()
    del graph
    return [copied, torch.cuda.memory_allocated() - before < MIB, block(1800 * MIB).numel()]


def a_graph_reads_a_table_that_was_freed_since():
    torch.cuda.empty_cache()
    table, target = block(16 * MIB), block(8)
    table[-8:].copy_(torch.arange(8, dtype=torch.uint8))
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        target.copy_(table[-8:])
    table = block(32 * MIB)
    seen = []
    for size in (48, 64, 96):
        other = block(size * MIB)
        other[-8:].copy_(torch.full((8,), 9, dtype=torch.uint8))
        graph.replay()
        seen.append(target.tolist())
    return seen


def a_capture_takes_the_arenas_idle_memory():
    block(1536 * MIB)
    graph = torch.cuda.CUDAGraph()
    try:
        with capture(graph):
            inside = block(1024 * MIB)
            inside[:8].zero_()
    except torch.cuda.OutOfMemoryError:
        return "out of memory"
    return inside.numel() // MIB


def a_tensor_takes_a_dead_graphs_memory():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(1536 * MIB)[:8].zero_()
    del graph
    return block(1536 * MIB).numel() // MIB


def graphs_that_share_a_pool():
    source = torch.arange(8).cuda()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        middle = source.clone()
    with torch.cuda.graph(second, pool=first.pool()):
        last = middle.clone()
    source.copy_(torch.arange(8, 16))
    first.replay()
    second.replay()
    return last.tolist()


def graphed_callable():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).cuda()
    graphed = torch.cuda.make_graphed_callables(model, (torch.empty(8, 64, device="cuda"),))
    for _ in range(3):
        graphed(torch.empty(8, 64, device="cuda")).sum().backward()
    return list(model[0].weight.grad.shape)


def reduce_overhead_with_branches():
    """Going back to the root for another branch restores the pool from a checkpoint."""

    @torch.compile(mode="reduce-overhead")
    def first(x):
        return x @ x

    @torch.compile(mode="reduce-overhead")
    def left(x):
        return x @ x @ x

    @torch.compile(mode="reduce-overhead")
    def right(x):
        return (x @ x).relu()

    restore, restores = torch._C._cuda_setCheckpointPoolState, []
    torch._C._cuda_setCheckpointPoolState = lambda *given: restores.append(restore(*given))
    torch._inductor.config.triton.slow_path_cudagraph_asserts = True
    x, held = torch.empty(64, 64, device="cuda"), []
    for branch in (left, left, left, right, right, right, left, right, left, right):
        torch.compiler.cudagraph_mark_step_begin()
        branch(first(x))
        held.append(torch.cuda.memory_allocated())
    manager = torch._inductor.cudagraph_trees.get_container(0).tree_manager
    (root,) = manager.get_roots()
    seen = {"branches": len(root.children), "restores": len(restores), "held": held[-1] - held[-3]}
    del manager, root
    torch.compiler.reset()
    return seen


def statistics_in_a_compiled_function():
    @torch.compile(backend="eager")
    def function(x):
        return x + 1, torch.cuda.memory_allocated() > 0

    return function(torch.empty(8, device="cuda"))[1]


def pool_with_its_own_allocator():
    """The pattern of vLLM's sleep mode: it finds and frees what it needs from the snapshot."""
    if not hasattr(torch.cuda, "MemPool"):
        return MISSING
    driver, sizes = ctypes.CDLL("libcuda.so.1"), []
    pointer, size_t = ctypes.c_void_p, ctypes.c_size_t

    @ctypes.CFUNCTYPE(pointer, size_t, ctypes.c_int, pointer)
    def allocate(size, _device, _stream):
        address = pointer()
        sizes.append(size)
        driver.cuMemAlloc_v2(ctypes.byref(address), size_t(size))
        return address.value

    @ctypes.CFUNCTYPE(None, pointer, size_t, ctypes.c_int, pointer)
    def free(address, size, _device, _stream):
        sizes.append(-size)
        driver.cuMemFree_v2(pointer(address))

    outside = block(30 * MIB)
    functions = (ctypes.cast(function, pointer).value for function in (allocate, free))
    allocator = torch._C._cuda_customAllocator(*functions)
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        inside = block(64 * MIB - 5)
        refusal = refusal_of(4096 * MIB)[0]
    own = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == pool.id]
    segments = pool.snapshot() if hasattr(pool, "snapshot") else own
    listed = [segment["total_size"] for segment in segments]
    requested = torch.cuda.memory_stats()["requested_bytes.large_pool.current"]
    seen = [refusal, listed, requested - outside.numel() - inside.numel()]
    del inside, pool
    torch.cuda.empty_cache()
    return [*seen, sizes]


def pool_that_lends_its_memory():
    if not hasattr(torch.cuda, "MemPool") or torch.__version__ < "2.8":
        return MISSING
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        block(1536 * MIB)
    return block(1024 * MIB).numel() // MIB


def refusal_of(size):
    """The error's figures of the request and of all tensors, or None."""
    try:
        block(size)
    except torch.cuda.OutOfMemoryError as error:
        allocated = str(error).partition("Of the allocated memory ")[2]
        return [str(error).partition(". GPU")[0], allocated.partition(" is")[0]]
    return None


@contextmanager
def capped(fraction):
    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def lending_under_a_cap():
    if not hasattr(torch.cuda, "MemPool") or torch.__version__ < "2.8":
        return MISSING
    with capped(0.25):
        kept = block(200 * MIB)
        pool = torch.cuda.MemPool(use_on_oom=True)
        with torch.cuda.use_mem_pool(pool):
            address = block(240 * MIB).data_ptr()
        borrowed = block(240 * MIB)
        return [borrowed.data_ptr() == address, refusal_of(210 * MIB)[0], kept.numel()]


def a_pool_beside_tensors_under_a_cap():
    with capped(0.25):
        kept = block(300 * MIB)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            inside = block(100 * MIB)
            inside[:8].zero_()
            refusal = refusal_of(220 * MIB)
    return [refusal, kept.numel()]


def caching_switched_off():
    if not hasattr(torch.cuda, "caching_allocator_enable"):
        return MISSING
    cached = block(MIB)
    torch.cuda.caching_allocator_enable(False)
    try:
        before = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
        uncached = block(64 * MIB)
        seen = [torch.cuda.memory_allocated() - before[0], before[1] - torch.cuda.mem_get_info()[0]]
        del uncached, cached
        return [*seen, before[1] - torch.cuda.mem_get_info()[0]]
    finally:
        torch.cuda.caching_allocator_enable(True)


def cudnn_benchmark():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).cuda()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for size in (32, 40):
            output = model(torch.empty(4, 3, size, size, device="cuda"))
            output.sum().backward()
    return [output.grad_fn.name(), list(model[0].weight.grad.shape)]


def cudnn_benchmark_that_overreaches():
    """It is offered the whole card, whatever the cap, and halves its workspace until that fits."""
    os.environ["GPUSIM_CUDNN_WORKSPACE_MIB"] = "1400"
    model, images = nn.Conv2d(3, 8, 3, bias=False).cuda(), torch.empty(4, 3, 48, 48, device="cuda")
    torch.cuda.reset_accumulated_memory_stats()
    with capped(0.25), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        model(images)
    del os.environ["GPUSIM_CUDNN_WORKSPACE_MIB"]
    return torch.cuda.memory_stats()["num_ooms"]


def failure_right_after_a_cudnn_benchmark():
    model, images = nn.Conv2d(3, 8, 3, bias=False).cuda(), torch.empty(4, 3, 56, 56, device="cuda")
    with capped(0.25), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        model(images)
        return refusal_of(600 * MIB)[0]


def load(method):
    kept = block(MIB)  # A forked worker inherits it.
    loader = data.DataLoader(
        range(8), batch_size=4, num_workers=1, pin_memory=True, multiprocessing_context=method
    )
    return [batch.cuda(non_blocking=True).tolist() for batch in loader] + [kept.numel()]


def forked_loader():
    return load("fork")


def spawned_loader():
    return load("spawn")


def dlpack_round_trip():
    before = torch.cuda.memory_allocated()
    original = torch.arange(1000).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        borrowed = torch.from_dlpack(original)
        same = borrowed.data_ptr() == original.data_ptr()
        values = borrowed.cpu()
    capsule = dlpack.to_dlpack(borrowed)
    del original, borrowed
    held = torch.cuda.memory_allocated() - before
    values += dlpack.from_dlpack(capsule).cpu()
    return [same, held, int(values.sum()), torch.cuda.memory_allocated() - before]


def lazy_clone():
    original = torch.arange(8).cuda()
    clone = torch._lazy_clone(original)
    clone.copy_(torch.arange(8, 16))
    return [original.tolist(), clone.tolist()]


def copies_between_devices():
    values = torch.arange(4 * MIB // 8)
    early = values.to("cuda:0")
    there = early.to("cuda:1", non_blocking=True)  # Enables peer access.
    back = block(100 * MIB, "cuda:0").view(torch.long)[: len(values)]  # On later pages.
    back.copy_(there)
    return [torch.equal(tensor.cpu(), values) for tensor in (there, back)]


def data_parallel():
    """One process, with NCCL between its devices."""
    copies = torch.cuda.comm.broadcast(torch.arange(8).cuda(), [0, 1])
    total = torch.cuda.comm.reduce_add(copies, 0)
    model = nn.DataParallel(nn.Linear(512, 512).cuda())
    model(torch.empty(8, 512, device="cuda")).sum().backward()
    time.sleep(0.1)  # For the backward threads to drop their references.
    return [copies[1].tolist(), total.tolist(), list(model.module.weight.grad.shape)]
