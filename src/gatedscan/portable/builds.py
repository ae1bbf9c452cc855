"""Starts a kernel that Triton has already built for arguments of the same kinds, without asking Triton again.

Triton takes longer to find a build than a small call's kernels take to run. The key here is finer than its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from triton import JITFunction
from triton.compiler import CompiledKernel

_PLAIN = {int, float, bool, type(None)}
_ALIGNMENT = 128
_MOST = 4096  # Each length has keys of its own.
_built: dict[tuple[Any, ...], CompiledKernel] = {}


def start(kernel: Any, programs: int, values: Sequence[Any], options: dict[str, int], device: torch.device) -> None:
    # Whoever has wrapped Triton's launch, as a checker or an emulator does, must see every one.
    if type(kernel).run.__module__ != JITFunction.__module__:
        kernel[(programs,)](*values, **options)
        return
    key = (kernel.fn, device, *options.items(), *[x if type(x) in _PLAIN else _kind(x) for x in values])
    if (build := _built.get(key)) is not None:
        build[programs, 1, 1](*values)
        return
    build = kernel[(programs,)](*values, **options)
    # AMD's builds depend on the tensors' sizes too.
    if isinstance(build, CompiledKernel) and build.metadata.target.backend == "cuda":
        if len(_built) >= _MOST:
            _built.clear()
        _built[key] = build


def _kind(x: Any) -> tuple[Any, ...]:
    """Of a tensor, or of a descriptor, whose layout follows from its block."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.data_ptr() % _ALIGNMENT
    return x.base.dtype, *x.block_shape
