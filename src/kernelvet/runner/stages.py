"""Sparing Triton's last compile stages where another specialisation of a kernel came to the same code."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from triton._C.libtriton import llvm
from triton.backends.nvidia.compiler import CUDABackend

_MOST_KEPT = 256


def reuse_results() -> None:
    CUDABackend.make_ptx, CUDABackend.make_cubin = _reused(CUDABackend.make_ptx), _reused(CUDABackend.make_cubin)


def _reused(stage: Callable[..., Any]) -> Callable[..., Any]:
    results: dict[tuple[str, str], tuple[Any, dict[str, Any]]] = {}

    @functools.wraps(stage)
    def reusing(backend: Any, text: Any, metadata: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not isinstance(text, str) or len(results) >= _MOST_KEPT:
            return stage(backend, text, metadata, *args, **kwargs)
        if (key := (text, repr((args, kwargs)))) not in results:
            before = dict(metadata)
            result = stage(backend, text, metadata, *args, **kwargs)
            results[key] = result, {k: v for k, v in metadata.items() if k not in before or before[k] is not v}
        metadata.update(results[key][1])
        return results[key][0]

    return reusing


def reuse_optimised() -> None:
    """LLVM's optimiser runs at the end of `make_llir`, so only there does it show that the code is known."""
    lower, optimise = CUDABackend.make_llir, llvm.optimize_module
    results: dict[tuple[str, ...], Any] = {}
    call = threading.local()

    def unless_known(module: Any, *args: Any, **kwargs: Any) -> None:
        if key := getattr(call, "key", None):
            call.key = (*key, str(module), repr((args, kwargs)))
        if not key or call.key not in results:
            optimise(module, *args, **kwargs)

    @functools.wraps(lower)
    def reusing(backend: Any, module: Any, metadata: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        call.key = options = (repr((args, kwargs)),)
        try:
            text = lower(backend, module, metadata, *args, **kwargs)
            if call.key != options and len(results) < _MOST_KEPT:
                results.setdefault(call.key, text)
            return results.get(call.key, text)
        finally:
            call.key = None

    CUDABackend.make_llir, llvm.optimize_module = reusing, unless_known
