"""PyTorch's own settings, which a runner otherwise changes for precision and repeatability."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from kernelvet.tensors import SPLIT_SUMS_IN_16_BITS, flag


def allows_tf32() -> bool:
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # Raised once the newer precision settings have been used.
        return True


@contextmanager
def pytorch_defaults() -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    defaults: list[tuple[Any, str, bool]] = [(cudnn, "allow_tf32", True), (cudnn, "deterministic", False)]
    with ExitStack() as undo:
        for setting in defaults + [(matmul, name, True) for name in SPLIT_SUMS_IN_16_BITS]:
            with suppress(RuntimeError):  # Raised once the newer precision settings have been used.
                undo.enter_context(flag(*setting))
        yield
