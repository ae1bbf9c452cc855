"""Ways to lay the same values out in memory. The gaps of a view hold NaN, or for integers other entries."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelvet.tensors import map_tensors, spreadable, tensors_in


@dataclass(frozen=True)
class Layout:
    name: str  # completes "x ..."
    lay: Callable[[Tensor], Tensor] = field(compare=False, repr=False)
    least_axes: int = 1  # that are longer than 1
    offset: int = 0  # elements between the allocation's start and the tensor's
    repeats: bool = False  # it changes the values: every entry is the first

    def takes(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided or sum(size > 1 for size in tensor.shape) < self.least_axes:
            return False
        if self.repeats and not (len(tensor) > 1 and tensor.is_floating_point()):
            return False
        return bool(self.offset or self.repeats) or self.lay(tensor).stride() != tensor.stride()

    def chosen(self, arguments: list[Any], laid: int | None) -> list[bool]:
        """Whether each input tensor gets the layout."""
        return [laid in (None, index) and self.takes(tensor) for index, tensor in enumerate(tensors_in(arguments))]

    def applied(self, arguments: list[Any], laid: int | None) -> list[Any]:
        chosen = iter(self.chosen(arguments, laid))
        return list(map_tensors(lambda tensor: self.lay(tensor) if next(chosen) else tensor, arguments))


def _last_long_axis(tensor: Tensor) -> int:
    return max(axis for axis, size in enumerate(tensor.shape) if size > 1)


def _gaps(tensor: Tensor, axis: int) -> Tensor:
    return torch.full_like(tensor, math.nan) if tensor.is_floating_point() else tensor.roll(1, axis)


def _transposed(tensor: Tensor) -> Tensor:
    *_, outer, inner = (axis for axis, size in enumerate(tensor.shape) if size > 1)
    return tensor.transpose(outer, inner).contiguous().transpose(outer, inner)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 3 else tensor


def _first_half(tensor: Tensor) -> Tensor:
    axis = _last_long_axis(tensor)
    return torch.cat([tensor, _gaps(tensor, axis)], axis).contiguous().narrow(axis, 0, tensor.shape[axis])


def _every_other(axis_of: Callable[[Tensor], int]) -> Callable[[Tensor], Tensor]:
    def lay(tensor: Tensor) -> Tensor:
        axis = axis_of(tensor)
        return torch.stack([tensor, _gaps(tensor, axis)], axis + 1).contiguous().select(axis + 1, 0)

    return lay


TRANSPOSED = Layout("transposed in memory", _transposed, least_axes=2)
CHANNELS_LAST = Layout("in channels-last order", _channels_last, least_axes=2)
SLICED = Layout("as the first half of a wider tensor", _first_half, least_axes=2)
STEPPED = Layout("with a step of 2 along its last axis", _every_other(_last_long_axis))
SPACED = Layout("with a step of 2 along its first axis", _every_other(lambda tensor: 0), least_axes=3)
APART = Layout("with gaps between its entries", lambda t: SPACED.lay(t) if spreadable(t) else t)
MISALIGNED = Layout("one element past an aligned address", lambda tensor: tensor, offset=1)
EXPANDED = Layout("expanded from its first entry", lambda t: t[:1].contiguous().expand(t.shape), repeats=True)
