"""Distances between outputs. Large tensors are taken in pieces, so that comparing needs little memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kernelvet.oracle.expectation import Outputs

_PIECE = 2**18


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The elements, as real numbers of at least 32 bits."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    dtype = torch.float32 if real.is_floating_point() and real.element_size() <= 4 else torch.float64
    return (piece.to(dtype) for piece in real.reshape(-1).split(_PIECE) if piece.numel())


def extent(tensor: Tensor) -> tuple[float, float, int]:
    """The least and the greatest finite element, or zeros if there is none, and the count of the others."""
    lows, highs, others = [], [], 0
    for piece in pieces(tensor):
        finite = piece if piece.sum().isfinite() else piece[piece.isfinite()]
        others += piece.numel() - finite.numel()
        if finite.numel():
            lows.append(finite.min().item())
            highs.append(finite.max().item())
    return min(lows, default=0.0), max(highs, default=0.0), others


def largest(tensor: Tensor) -> float:
    return max(map(abs, extent(tensor)[:2]))


def _alike(first: Outputs, second: Outputs) -> bool:
    return first.keys() == second.keys() and all(first[name].shape == second[name].shape for name in first)


def change(first: Outputs, second: Outputs) -> float:
    """The largest change of an element over its output's largest magnitude. Another shape, or a new NaN, is 1."""
    if not _alike(first, second):
        return 1.0
    worst = 0.0
    for name in first:
        size = max(largest(first[name]), largest(second[name])) or 1.0
        for a, b in zip(pieces(first[name]), pieces(second[name])):
            if not math.isfinite(moved := (a - b).abs_().max().item() / size):
                same = (a == b) | (a.isnan() & b.isnan())
                moved = ((a.double() - b).abs_() / size).nan_to_num_(1.0, 1.0).masked_fill_(same, 0.0).max().item()
            worst = max(worst, moved)
    return worst


def least_tolerance(right: Outputs, given: Outputs | dict[str, float]) -> float:
    """The least `t` for which `allclose(right, given, atol=t, rtol=t)` holds. A number stands for a filled tensor."""
    worst = 0.0
    for name, tensor in right.items():
        answer = given.get(name)
        if isinstance(answer, float):
            low, high, others = extent(tensor)
            needed = max(abs(low - answer), abs(high - answer)) / (1 + abs(answer)) if tensor.numel() else 0.0
            worst = max(worst, math.inf if others else needed)
        elif answer is None or (answer.shape, answer.dtype) != (tensor.shape, tensor.dtype):
            return math.inf
        else:
            for a, b in zip(pieces(tensor), pieces(answer)):
                ratio = (a - b).abs_().div_(b.abs().add_(1))
                if math.isnan(needed := ratio.max().item()):
                    needed = ratio.masked_fill_(a == b, 0.0).nan_to_num_(math.inf, math.inf).max().item()
                worst = max(worst, needed)
    return worst
