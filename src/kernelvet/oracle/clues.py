"""What the places and the values of the wrong elements say of their cause."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelvet.tensors import HALVES, dtype_name

DROPS_NAN = "a maximum, minimum or comparison drops the NaN: tl.maximum, tl.max and fmaxf return the other operand"

_SMALLEST_BLOCK = 8
_CHANCE = 1e-6  # that scattered errors spare everything before the tail
_FEWEST_ROUND_NUMBERS = 4


def clue(got: Tensor, expected: Tensor, wrong: Tensor) -> str | None:
    return _place(wrong) or _narrow(got, expected, wrong)


def _place(wrong: Tensor) -> str | None:
    """Wrong elements that fill the end of one axis, or of the flat output, and occur nowhere else."""
    lines = [
        (wrong.movedim(axis, 0).reshape(size, -1), "row" if axis == 0 else f"axis {axis}")
        for axis, size in reversed(list(enumerate(wrong.shape)))
        if wrong.dim() > 1
    ]
    tails = []
    for rows, name in [*lines, (wrong.reshape(-1, 1), "element")]:
        hit = rows.any(1)
        start, length = int(hit.byte().argmax()), len(hit)
        tail = rows[start:]
        density = min(0.9, tail.float().mean().item())
        by_chance = (1 - density) ** rows[:start].numel()
        if by_chance < _CHANCE and density > 0.3 and hit[start:].float().mean() > 0.7:
            tails.append((-tail.numel(), start, length, name))
    if not tails:
        return None
    _, start, length, name = max(tails, key=lambda tail: tail[0])
    where = f"index {start:,} of {name}" if name.startswith("axis") else f"{name} {start:,}"
    block = start & -start
    if block >= _SMALLEST_BLOCK and length - start < block:
        return f"only the last partial block is wrong, from {where} on: a tail is dropped, or its mask or fill is off"
    if length - start > 1:
        return f"it is right up to {where} and wrong from there on: the grid, a block or a mask may not fit that size"
    return None


def _narrow(got: Tensor, expected: Tensor, wrong: Tensor) -> str | None:
    """Results that fit in 16 bits, though the right ones do not."""
    if got.dtype not in (torch.float32, torch.float64) or got.shape != wrong.shape:
        return None
    values, owed = got[wrong][:4096], expected[wrong][:4096].to(got.dtype)
    if len(values[values.isfinite()].unique()) < _FEWEST_ROUND_NUMBERS:
        return None
    for dtype in reversed(HALVES):
        if torch.equal(values.to(dtype).to(got.dtype), values) and (owed.to(dtype) != owed).float().mean() > 0.5:
            return f"every wrong value is a {dtype_name(dtype)} number: an accumulator or a buffer has that dtype"
    return None
