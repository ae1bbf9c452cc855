"""Sparing Triton's last two compile stages where another specialisation of a kernel came to the same code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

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
