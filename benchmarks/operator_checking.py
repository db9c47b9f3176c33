"""Tells the simulator's strict checker what each PyTorch operator reads and writes.

    with OperatorChecking():
        train()

This is for tests of an allocator. Under any dispatch mode PyTorch runs more slowly, and makes some
copies that it would otherwise avoid.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import gpusim


@dataclass(frozen=True)
class Signature:
    """How an operator uses its arguments. What it returns, it has written."""

    name: str
    arguments: tuple[str, ...]
    read: frozenset[str]
    written: frozenset[str]
    is_collective: bool


def _written_undeclared(namespace: str, name: str, arguments: Sequence[str]) -> set[str]:
    """The arguments that an operator writes although its schema does not say so."""
    if namespace == "c10d" and name.endswith("_"):
        return {each for each in arguments if each.startswith("output") or each == "tensors"}
    if "batch_norm" in name and "backward" not in name:
        return {"running_mean", "running_var"}
    return set()


@functools.cache
def signature(operator: OpOverload) -> Signature:
    schema = operator._schema
    namespace, name = schema.name.split("::")
    arguments = tuple(argument.name for argument in schema.arguments)
    written = {
        argument.name
        for argument in schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
    }
    written |= _written_undeclared(namespace, name, arguments)
    read = set(arguments) - written
    if name.endswith("_like") or name.startswith("new_"):
        read.discard("self")  # It only lends its shape or its type.
    is_collective = namespace == "c10d" or (
        namespace == "_c10d_functional" and "group_name" in arguments
    )
    return Signature(schema.name, arguments, frozenset(read), frozenset(written), is_collective)


def _gpu_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _gpu_tensors(item)
    elif isinstance(value, torch.Tensor) and value.is_cuda and value.layout == torch.strided:
        yield value


def _access(tensor: torch.Tensor, writes: bool) -> gpusim.Access:
    """From the first element to the last, with any gaps that the strides leave."""
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return gpusim.Access(tensor.data_ptr(), size, writes)


def _report(operator: Signature, mark: int, arguments: dict[str, object], result: object) -> None:
    read = list(_gpu_tensors([arguments.get(name) for name in operator.read]))
    written = list(_gpu_tensors([arguments.get(name) for name in operator.written]))
    if not operator.name.startswith("c10d::"):  # Those return their arguments, read or written.
        known = set(map(id, read + written))
        written += [tensor for tensor in _gpu_tensors(result) if id(tensor) not in known]
    devices = {tensor.get_device() for tensor in read + written}
    if len(devices) != 1:
        return  # Only copies span devices, and the simulator sees those for itself.
    (device,) = devices
    stream = torch.cuda.current_stream(device).cuda_stream
    if operator.is_collective:
        gpusim.launch(device, stream)  # The fake process group may not have.
    accesses = [_access(tensor, False) for tensor in read]
    accesses += [_access(tensor, True) for tensor in written]
    gpusim.report_operator(operator.name, mark, device, stream, accesses)


class OperatorChecking(TorchDispatchMode):
    """Autograd carries the mode to its own threads. It does nothing without --strict."""

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A DTensor, say, then comes back with the tensors inside it.
        kwargs = kwargs or {}
        mark = gpusim.work_mark()
        result = func(*args, **kwargs)
        operator = signature(func)
        if operator.is_collective and "nccl" in torch.distributed.get_backend_config():
            return result  # The stand-in for NCCL reports it, on the stream that it runs on.
        # Views and bare allocations give the device no work, so they need no list of their own.
        if gpusim.work_mark() != mark or operator.is_collective:
            arguments = dict(zip(operator.arguments, args, strict=False)) | kwargs
            _report(operator, mark, arguments, result)
        return result
