"""The few elements of an output that are read after a timed call."""

from __future__ import annotations

import math

import torch

COUNT = 512
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_USUAL = {torch.float16, torch.bfloat16, torch.float32, torch.float64, *_SAME_WIDTH.values()}


def spots(shape: torch.Size, seed: int, rows: tuple[int, list[int]] | None = None) -> torch.Tensor:
    """Row-major positions, with the first and the last among them.

    With `rows`, they are the same elements of the whole tensor as those of a tensor that holds only these rows.
    """
    kept = rows[1] if rows and shape[:1] == (rows[0],) else None
    each = math.prod(shape[1:])
    total = each * len(kept) if kept else math.prod(shape)
    if not total:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    drawn = torch.randint(total, (COUNT,), generator=torch.Generator().manual_seed(seed), device="cpu")
    drawn[0], drawn[1] = 0, total - 1
    return torch.tensor(kept, device="cpu")[drawn // each] * each + drawn % each if kept else drawn


def read(tensor: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    """Without views where it can: a timed call that waits for the GPU is charged for this function."""
    return torch.take(tensor, at) if tensor.dtype in _USUAL else torch.take(_bits(tensor), at).view(tensor.dtype)


def written(tensor: torch.Tensor, at: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A copy that holds these values."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    _bits(copy).view(-1)[at] = _bits(values)
    return copy


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Indexing lacks the newer dtypes."""
    return tensor if tensor.is_complex() else tensor.view(_SAME_WIDTH[tensor.element_size()])
