"""The memory that a candidate allocates, and what it moves to the host."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS

from kernelvet.runner import waiting
from kernelvet.runner.settings import allows_tf32
from kernelvet.task.measure import arithmetic
from kernelvet.tensors import FILLER, UNINITIALISED, Watcher, call_like_a_gpu, op_name, tensors_in

_PYTORCH = ("aten", "prims", "prim", "profiler")
_PRODUCTS = re.compile(r"convolution|mm$|rnn|attention")
_GUARDING = re.compile(r"nan_to_num|clamp\w*|hardtanh|relu|threshold|f?m(ax|in)imum|fm(ax|in)|where|masked_fill")


def is_plain(value: Any) -> bool:
    """Whether it is a tensor with a storage of bytes."""
    kind = type(value) in (torch.Tensor, torch.nn.Parameter)
    return kind and value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class MemoryWatcher(Watcher):
    """Fills fresh allocations, so that a recycled right answer cannot stand in for an unwritten one."""

    supports_higher_order_operators = True

    def __init__(self, fill: bool = True, filler: int = FILLER) -> None:
        super().__init__()
        self.fill, self.filler = fill, filler
        self.host_elements = 0
        self.custom_calls = 0
        self.tf32 = False  # PyTorch multiplied while it was allowed, if only for that operation

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        waiting.look()
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        if func.namespace not in _PYTORCH:
            self.custom_calls += 1
            return self.custom(func, args, kwargs or {})
        return self.stock(func, args, kwargs or {})

    def custom(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One that is written in Python allocates and launches like any other code of the candidate's."""
        return self.entered(func, args, kwargs) if func.name() in OPDEFS else func(*args, **kwargs)

    def entered(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a custom operator with this mode on."""
        tensors = tensors_in((args, kwargs))
        backend = "CUDA" if any(tensor.is_cuda for tensor in tensors) else "CPU"
        if not tensors or not torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), backend):
            return func(*args, **kwargs)
        with self:
            return func.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, backend)), *args, **kwargs)

    def stock(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one of PyTorch's own operations."""
        result = call_like_a_gpu(func, args, kwargs)
        name = op_name(func)
        self.tf32 = self.tf32 or (_PRODUCTS.search(name) is not None and allows_tf32())
        if name in UNINITIALISED:
            if self.fill and is_plain(result):
                result.untyped_storage().fill_(self.filler)
                if result.is_cuda and not capturing():
                    waiting.hand_over()
        elif name in ("_to_copy", "copy_", "_local_scalar_dense"):
            source = args[name == "copy_"]
            on_device = isinstance(source, torch.Tensor) and source.is_cuda
            if on_device and not any(tensor.is_cuda for tensor in tensors_in(result)):
                self.host_elements += source.numel()
        return result


class WorkMeter(MemoryWatcher):
    """Adds up the arithmetic that PyTorch does."""

    work = integer_work = 0
    guards = False  # it clamped, or replaced some values

    def stock(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().stock(func, args, kwargs)
        work = arithmetic(func, args, tensors_in(result))
        if any(tensor.is_floating_point() for tensor in tensors_in((args, result))):
            self.work += work
        else:
            self.integer_work += work
        self.guards |= bool(_GUARDING.fullmatch(op_name(func).removesuffix("_")))
        return result
