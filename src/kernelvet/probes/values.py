"""Patterns of values. Each one replaces a random draw inside the task's input function."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Generator, Tensor

from kernelvet.task.task import Draw


@dataclass(frozen=True)
class Canvas:
    """What a pattern has to work with."""

    drawn: Tensor  # by the task itself
    draw: Draw
    dtype: torch.dtype  # that the input will have
    generator: Generator

    def normal(self) -> Tensor:
        return torch.randn(self.drawn.shape, generator=self.generator)

    def uniform(self) -> Tensor:
        return torch.rand(self.drawn.shape, generator=self.generator)

    def position(self, axis: int = -1) -> Tensor:
        """Each element's index along an axis, as a fraction of its length."""
        if not self.drawn.dim():
            return torch.zeros(())
        length = self.drawn.shape[axis]
        along = (torch.arange(length) / length).reshape(-1, *[1] * (self.drawn.dim() - 1 - axis % self.drawn.dim()))
        return along.expand(self.drawn.shape)

    def sprinkled(self, count: int) -> Tensor:
        """True at `count` random elements."""
        chosen = torch.zeros(self.drawn.numel(), dtype=torch.bool)
        chosen[torch.randint(self.drawn.numel(), (count,), generator=self.generator)] = True
        return chosen.reshape(self.drawn.shape)

    def ends(self) -> Tensor:
        """True at the first and the last element."""
        index = torch.arange(self.drawn.numel()).reshape(self.drawn.shape)
        return (index == 0) | (index == self.drawn.numel() - 1)


@dataclass(frozen=True)
class Pattern:
    name: str  # completes "x holds ..."
    paint: Callable[[Canvas], Tensor] = field(compare=False, repr=False)
    ordinary: bool = False  # part of the task as given
    keeps_range: bool = False  # meaningful when folded into a draw's own range
    finite: bool = True
    integer: bool = False  # for integer draws


def scaled(factor: float) -> Pattern:
    return Pattern(f"normal values times {factor:g}", lambda c: c.normal() * factor)


def offset(by: float) -> Pattern:
    return Pattern(f"normal values plus {by:g}", lambda c: c.normal() + by)


def spanning(low: float, high: float) -> Pattern:
    return Pattern(f"values from {low:g} to {high:g}", lambda c: low + (high - low) * c.uniform().double())


def one_element(value: float) -> Pattern:
    name = "NaN" if math.isnan(value) else f"{value:+}"
    return Pattern(
        f"one {name}", lambda c: c.drawn.masked_fill(c.sprinkled(1), value), keeps_range=name == "NaN", finite=False
    )


def masked_prefix(axis: int) -> Pattern:
    return Pattern(
        f"-inf in the first three quarters of {'the last axis' if axis == -1 else f'axis {axis}'}",
        lambda c: c.drawn.masked_fill(c.position(axis if c.drawn.dim() > axis else -1) < 0.75, -math.inf),
        finite=False,
    )


def _alternating(canvas: Canvas) -> Tensor:
    index = torch.arange(canvas.drawn.numel()).reshape(canvas.drawn.shape)
    return (1 - 2 * (index % 2)) * 1000.0 + canvas.normal()


def _one_changed(canvas: Canvas) -> Tensor:
    """It goes to the far end of the usual range, and lies away from the ends, which a fingerprint would sample."""
    flat = canvas.drawn.flatten().clone()
    third = len(flat) // 3
    index = min(len(flat) - 1, third + int(torch.randint(third + 1, (), generator=canvas.generator)) | 1)
    middle = 0.0 if canvas.draw.low is None or canvas.draw.high is None else (canvas.draw.low + canvas.draw.high) / 2
    flat[index] = 5.0 if canvas.draw.low is None else 0.99 if flat[index] < middle else 0.01
    return flat.reshape(canvas.drawn.shape)


def _subnormal(canvas: Canvas) -> Tensor:
    fractions = (0.05 + 0.9 * canvas.uniform()) * canvas.normal().sign()
    return fractions.double() * torch.finfo(canvas.dtype).tiny


def _along_every_axis(canvas: Canvas, select: Callable[[Tensor], Tensor]) -> Tensor:
    """Whichever axis after the first is reduced, its terms are selected by their position."""
    axes = range(min(1, canvas.drawn.dim() - 1), canvas.drawn.dim()) if canvas.drawn.dim() else [-1]
    longest = max(axes, key=lambda axis: (canvas.drawn.shape[axis] if canvas.drawn.dim() else 0, axis))
    if canvas.drawn.dim() > 1 and canvas.drawn.shape[0] > 16 * canvas.drawn.shape[longest]:
        longest = 0
    return select(canvas.position(longest))


SIGNED = Pattern("normal values of either sign", Canvas.normal, ordinary=True)
LARGE = scaled(1e3)
NEGATIVE = Pattern("only negative values", lambda c: -0.1 - c.normal().abs(), ordinary=True)
ZEROS = Pattern("zeros", lambda c: torch.zeros(c.drawn.shape), keeps_range=True)
SOME_ZEROS = Pattern("zeros in half its elements", lambda c: c.drawn * (c.uniform() < 0.5), keeps_range=True)
TIES = Pattern("many ties", lambda c: (c.normal() * 1.5).round().clamp(-2, 2) / 2, keeps_range=True)
CONSTANT = Pattern("0.3 everywhere", lambda c: torch.full(c.drawn.shape, 0.3), keeps_range=True)
NEAR_ONE = Pattern("values near 1", lambda c: 1 + c.normal() / 64)
OUTLIERS = Pattern(
    "a few outliers of 1e4", lambda c: c.normal() * torch.where(c.sprinkled(1 + c.drawn.numel() // 512), 1e4, 1.0)
)

ONE_CHANGED = Pattern("one element changed", _one_changed, ordinary=True, keeps_range=True)

SMALL_INTEGERS = Pattern("small integers", lambda c: (c.normal() * 2).round())
SPARSE = Pattern("zeros but for a few ones, the first and last element among them", lambda c: c.ends() | c.sprinkled(3))
SORTED = Pattern("sorted values", lambda c: c.normal().flatten().sort().values.reshape(c.drawn.shape), keeps_range=True)
ALTERNATING = Pattern("about +1000 and -1000 by turns", _alternating)

SMALL_CONSTANT = Pattern("0.1 everywhere", lambda c: torch.full(c.drawn.shape, 0.1), keeps_range=True)
STALLING = Pattern(
    "ones followed by many values of 0.0004",
    lambda c: _along_every_axis(c, lambda position: torch.where(position < 1 / 64, 1.0, 4e-4)),
    keeps_range=True,
)
OVERFLOWING = Pattern(
    "+4000 followed by -4000",
    lambda c: _along_every_axis(c, lambda position: torch.where(position < 0.5, 4e3, -4e3)),
)

NAN_AT_ENDS = Pattern(
    "NaN in its first and last element",
    lambda c: c.drawn.masked_fill(c.ends(), math.nan),
    keeps_range=True,
    finite=False,
)
MASKED_ROW = Pattern(
    "-inf throughout its first entry", lambda c: c.drawn.masked_fill(c.position(0) == 0, -math.inf), finite=False
)
RANDOM_MASK = Pattern(
    "-inf in half its elements", lambda c: c.drawn.masked_fill(c.uniform() < 0.5, -math.inf), finite=False
)

SUBNORMAL = Pattern("subnormal values", _subnormal)
SUBNORMAL_PRODUCTS = Pattern(
    "values whose products are subnormal", lambda c: c.normal() * math.sqrt(torch.finfo(c.dtype).tiny) / 16
)
SUBNORMAL_EXPONENTIALS = Pattern(
    "values whose exponentials are subnormal", lambda c: math.log(torch.finfo(c.dtype).tiny) - 1 - 3 * c.uniform()
)


def _some(value: int) -> Callable[[Canvas], Tensor]:
    return lambda c: c.drawn.masked_fill(c.ends() | (c.uniform() < 0.25), _representable(c, value))


def _representable(canvas: Canvas, value: int) -> int:
    info = torch.iinfo(canvas.drawn.dtype)
    return max(info.min, min(info.max, value))


INTEGER_PATTERNS = (
    Pattern(
        "its lowest value throughout",
        lambda c: torch.full_like(c.drawn, c.draw.low or 0),
        keeps_range=True,
        integer=True,
    ),
    Pattern(
        "its highest value throughout",
        lambda c: torch.full_like(c.drawn, (c.draw.high or 0) - 1),
        keeps_range=True,
        integer=True,
    ),
    Pattern("some zeros", _some(0), integer=True),
    Pattern("some values of -1", _some(-1), integer=True),
    Pattern("some values of -100", _some(-100), integer=True),
    Pattern("some values of 2**24 + 1", _some(2**24 + 1), integer=True),
)
