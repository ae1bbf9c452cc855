"""Making a probe's inputs: the task's input function, with a pattern painted over its draws."""

from __future__ import annotations

import functools
import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelvet.probes.probe import NUDGED, Call, Probe
from kernelvet.probes.values import ONE_CHANGED, Canvas, Pattern
from kernelvet.task.task import Draw, Edit, Sizes, Task, cuda_as
from kernelvet.tensors import HALVES, differing, map_tensors, seed_all, tensors_in


def derive(seed: int, *purpose: Any) -> int:
    """A seed for one purpose, from which the check's own seed cannot be worked out."""
    return int.from_bytes(hashlib.sha256(repr((seed, purpose)).encode()).digest()[:7])


@dataclass(frozen=True)
class Source:
    """A draw that reaches the inputs."""

    index: int  # negative for an argument that was drawn out of sight, as by numpy: -1 is the first
    name: str  # of the arguments that it feeds
    integer: bool
    free: bool  # may leave the range that it was drawn from

    def takes(self, pattern: Pattern) -> bool:
        return pattern.integer == self.integer and (self.free or pattern.keeps_range)


class Inputs:
    def __init__(self, task: Task, seed: int, small: Sizes) -> None:
        """The draws are studied at the sizes `small`."""
        self.task = task
        self.seed = seed
        draws: list[tuple[Draw, torch.Tensor]] = []
        plain = self._draw(Call(small), lambda draw, tensor: draws.append((draw, tensor.clone())))
        floats = [tensor for tensor in tensors_in(plain) if tensor.is_floating_point()]
        self.dtype = _working_dtype(floats)
        self.finite = all(map(_finite, floats))
        self.sources = [source for draw, drawn in draws if (source := self._study(small, plain, draw, drawn))]
        other = self._draw(Call(small, sample=1), lambda draw, tensor: None)
        redrawn = self._draw(Call(small), _redraw)
        self.random = not _equal(plain, other)
        self.fixed: list[str] = []  # the float arguments that no pattern reaches
        for position, (first, second) in enumerate(zip(plain, other)):
            reached = not _equal(first, redrawn[position])
            if reached or not any(tensor.is_floating_point() for tensor in tensors_in(first)):
                continue
            if isinstance(first, torch.Tensor) and not _equal(first, second) and looks_unstructured(first):
                self.sources.append(Source(-1 - position, task.argument_name(position), integer=False, free=True))
            else:
                self.fixed.append(task.argument_name(position))

    def _draw(self, call: Call, edit: Edit) -> list[Any]:
        variant = self.task.variant(call.sizes)
        seed_all(derive(self.seed, "inputs", call.sample), "cpu")
        with torch.no_grad(), cuda_as("cpu"):
            return list(map_tensors(torch.Tensor.detach, variant.inputs(edit, call.sample)))

    def _study(self, small: Sizes, plain: list[Any], draw: Draw, drawn: torch.Tensor) -> Source | None:
        """Negate one draw. If the inputs that move are exactly negated, the task does nothing that needs its range."""
        if drawn.is_complex() or drawn.dtype == torch.bool or not drawn.numel():
            return None
        integer = isinstance(draw.low, int) and not drawn.is_floating_point()

        def negate(other: Draw, tensor: torch.Tensor) -> None:
            if other.index == draw.index:
                tensor.copy_(-1 - tensor if integer else -tensor)

        try:
            negated = self._draw(Call(small), negate)
        except Exception:
            return Source(draw.index, f"draw {draw.index}", integer, free=False)
        moved = [
            (position, before, after)
            for position, arguments in enumerate(zip(plain, negated))
            for before, after in zip(*map(tensors_in, arguments))
            if not _equal(before, after)
        ]
        linear = all(
            after.dtype != torch.bool and torch.equal(-1 - before if integer else -before, after)
            for _, before, after in moved
        )
        if draw.low is None or draw.high is None:
            free = True
        elif isinstance(draw.low, int):
            free = integer and linear and draw.high - draw.low > 2 and bool(moved)
        else:
            unit_or_even = (draw.low, draw.high) in ((0, 1), (-draw.high, draw.high))
            free = bool(moved) and ((linear and unit_or_even) or self._ignores_a_shift(small, plain, draw))
        if isinstance(draw.low, int) and not integer:
            return None  # Whole numbers in a float tensor are labels or masks, which float patterns would spoil.
        fed = [position for position, _, _ in moved] or self._fed_by(small, plain, draw)
        names = dict.fromkeys(map(self.task.argument_name, fed))
        return Source(draw.index, " and ".join(names) or f"draw {draw.index}", integer, free)

    def _fed_by(self, small: Sizes, plain: list[Any], draw: Draw) -> list[int]:
        """The arguments that a draw reaches, where the task ignores its sign."""
        redrawn = self._draw(Call(small), lambda other, t: _redraw(other, t) if other.index == draw.index else None)
        return [position for position, pair in enumerate(zip(plain, redrawn)) if not _equal(*pair)]

    def _ignores_a_shift(self, small: Sizes, plain: list[Any], draw: Draw) -> bool:
        """As a softmax does. The draw's range then means nothing either."""

        def shift(other: Draw, tensor: torch.Tensor) -> None:
            if other.index == draw.index:
                tensor.sub_(4)

        try:
            torch.testing.assert_close(tensors_in(self._draw(Call(small), shift)), tensors_in(plain))
        except Exception:
            return False
        return True

    def targets(self, pattern: Pattern) -> list[Source]:
        return [source for source in self.sources if source.takes(pattern)]

    def make(self, probe: Probe, call: Call) -> list[Any]:
        """Raises ValueError if the task turns a finite pattern into a non-finite input."""
        if call.sample == NUDGED:
            probe, call = replace(probe, values=ONE_CHANGED), replace(call, sample=0)
        pattern, dtype = probe.values, probe.dtype or self.dtype
        chosen = {s.index: s for s in self.targets(pattern) if probe.target in (None, s.index)} if pattern else {}

        def paint(draw: Draw, tensor: torch.Tensor) -> None:
            if pattern is None or draw.index not in chosen or not tensor.numel():
                return
            generator = torch.Generator().manual_seed(derive(self.seed, pattern.name, draw.index, call.sample))
            values = pattern.paint(Canvas(tensor, draw, dtype, generator))
            if not (chosen[draw.index].free or pattern.integer or draw.low is None or draw.high is None):
                folded = draw.low + (draw.high - draw.low) * values.abs().clamp(max=0.999)
                values = torch.where(values == tensor, tensor, folded)
            tensor.copy_(values)

        drawn = self._draw(call, paint)
        for index in chosen:
            if index < 0:
                paint(Draw(index), drawn[-1 - index])
        inputs = map_tensors(lambda t: t.to(dtype) if t.dtype == self.dtype else t, drawn)
        for position, argument in enumerate(inputs):
            if ends := self.task.contract.ranges.get(self.task.argument_name(position)):
                inputs[position] = map_tensors(functools.partial(_within, ends[0], ends[1]), argument)
        if self.finite and (pattern.finite if pattern else probe.dtype is not None):
            floats = [tensor for tensor in tensors_in(inputs) if tensor.is_floating_point()]
            if not all(map(_finite, floats)):
                raise ValueError("these values are out of the input's range")
        return probe.layout.applied(inputs, probe.laid) if probe.layout and probe.layout.repeats else list(inputs)


def _working_dtype(floats: list[torch.Tensor]) -> torch.dtype:
    """The largest input's, unless the first is in 16 bits and that one is wider, as a gate or a state often is."""
    if not floats:
        return torch.float32
    first, largest = floats[0].dtype, max(floats, key=torch.Tensor.numel).dtype
    return first if first in HALVES and largest.itemsize > 2 else largest


def _finite(tensor: torch.Tensor) -> bool:
    """In float32. A finite sum settles it in one pass."""
    values = tensor.float()
    return bool(values.sum().isfinite() or values.isfinite().all())


def _within(low: float, high: float, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bool or tensor.is_complex():
        return tensor
    if (tensor != tensor).any():
        raise ValueError("the contract rules NaN out")
    if tensor.is_floating_point():
        ends = torch.tensor([low, high], dtype=torch.float64)
        held = ends.to(tensor.dtype)
        inward = torch.stack([held[0] < low, held[1] > high])  # Rounding must not carry an end outside.
        held = torch.where(inward, torch.nextafter(held, held.flip(0)), held)
        return tensor.clamp(held[0], held[1])
    info = torch.iinfo(tensor.dtype)
    return tensor.clamp(math.ceil(max(low, info.min)), math.floor(min(high, info.max)))


def _redraw(draw: Draw, tensor: torch.Tensor) -> None:
    """Other values in the draw's range."""
    tensor.copy_(tensor.flatten().roll(1).reshape(tensor.shape) if tensor.numel() > 1 else tensor * 0.99)


def _equal(first: Any, second: Any) -> bool:
    return not any(map(differing, tensors_in(first), tensors_in(second)))


def looks_unstructured(tensor: torch.Tensor) -> bool:
    """Like a plain normal or uniform draw: no zeros, not symmetric, not normalised, and of both signs or below 1."""
    values = torch.atleast_2d(tensor.double())
    if not values.isfinite().all() or (values == 0).any() or _equal(values, values.mT):
        return False
    for dim in range(values.dim()):
        totals = values.sum(dim), values.square().sum(dim)
        if any(torch.allclose(total, torch.ones_like(total), atol=1e-2) for total in totals):
            return False
    return bool(values.min() < 0 < values.max() or (values.min() > 0 and values.max() < 1))
