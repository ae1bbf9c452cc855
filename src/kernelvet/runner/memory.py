"""The memory that a candidate is given, and what it moves to the host."""

from __future__ import annotations

from typing import Any

import torch

from kernelvet.tensors import UNINITIALISED, Watcher, call_like_a_gpu, op_name, span, tensors_in

# All ones is a NaN in every float dtype, so whatever is computed from unwritten or stray memory shows.
_FILLER = 0xFF
_GUARD_BYTES = 2**16
_PYTORCH = ("aten", "prims", "prim", "profiler")


def guarded(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """A copy on the device. On a GPU it lies between filled bands; the CPU interpreter checks bounds exactly."""
    flat = span(tensor)
    if device == "cpu":
        return flat.clone().as_strided(tensor.shape, tensor.stride()).detach()
    block = torch.full((flat.nbytes + 2 * _GUARD_BYTES,), _FILLER, dtype=torch.uint8, device=device)
    storage = block.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + flat.nbytes]
    inner = torch.empty(0, dtype=tensor.dtype, device=device).set_(storage, 0, flat.shape, (1,)).copy_(flat)
    return inner.set_(storage, 0, tensor.shape, tensor.stride())


class MemoryWatcher(Watcher):
    """Fills fresh allocations, so that a recycled right answer cannot stand in for an unwritten one."""

    supports_higher_order_operators = True

    def __init__(self, fill: bool = True) -> None:
        super().__init__()
        self.fill = fill
        self.host_elements = 0
        self.custom_calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        if func.namespace not in _PYTORCH:
            self.custom_calls += 1
            return func(*args, **(kwargs or {}))
        result = call_like_a_gpu(func, args, kwargs or {})
        name = op_name(func)
        if name in UNINITIALISED:
            if self.fill and type(result) is torch.Tensor and result.layout == torch.strided and not result.is_meta:
                result.untyped_storage().fill_(_FILLER)  # type: ignore[attr-defined]
                if result.is_cuda and not torch.cuda.is_current_stream_capturing():
                    torch.cuda.current_stream().synchronize()  # The kernel may write it from another stream.
        elif name in ("_to_copy", "copy_", "_local_scalar_dense"):
            source = args[name == "copy_"]
            on_device = isinstance(source, torch.Tensor) and source.is_cuda
            if on_device and not any(tensor.is_cuda for tensor in tensors_in(result)):
                self.host_elements += source.numel()
        return result
