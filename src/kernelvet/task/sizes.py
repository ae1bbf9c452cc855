"""Which knobs of a task are sizes, and how to make the task cheaper with them."""

from __future__ import annotations

import math
import traceback
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kernelvet.errors import UnusableReference, one_line
from kernelvet.task.draws import dimension_knob
from kernelvet.task.measure import QUICK, Measure, measure
from kernelvet.task.task import OWN, Sizes, Task

# A small constructor argument that changes no input is a setting (a stride, a kernel size), not a size.
_SMALLEST_WEIGHT_SIZE = 8


@dataclass(frozen=True)
class Dimension:
    """One size of the task. It moves several knobs when the reference takes them only together."""

    names: tuple[str, ...]
    own: int
    leading: bool  # the first axis of the first input
    in_inputs: bool
    in_constructor: bool

    def at(self, value: int) -> dict[str, int]:
        return dict.fromkeys(self.names, value)

    def of(self, sizes: Sizes) -> int:
        return dict(sizes).get(self.names[0], self.own)


def _in_triton(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return "triton.runtime.jit" in modules


class Sizer:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._measures: dict[Sizes, Measure | None] = {}
        try:
            self.own = self._measures[OWN] = measure(task.variant(OWN))
        except (Exception, SystemExit) as error:
            if _in_triton(error):  # References are measured on a CPU, where Triton's own message names no cause.
                raise UnusableReference(
                    f"the reference {task.name} launches a Triton kernel, and must be plain PyTorch; "
                    "are the reference and the candidate swapped?"
                ) from None
            raise UnusableReference(f"the reference {task.name} fails on its own inputs: {one_line(error)}") from None

    def measure(self, sizes: Sizes) -> Measure | None:
        """None if the reference does not take these sizes."""
        if sizes not in self._measures:
            try:
                self._measures[sizes] = measure(self.task.variant(sizes), self.own)
            except (Exception, SystemExit):
                self._measures[sizes] = None
        return self._measures[sizes]

    def cost(self, sizes: Sizes) -> float:
        found = self.measure(sizes)
        return found.cost if found else math.inf

    @cached_property
    def dimensions(self) -> list[Dimension]:
        knobs = self.task.knobs
        found = [dimension for name in knobs if (dimension := self._dimension((name,), knobs[name]))]
        free = {name for dimension in found for name in dimension.names}
        for value in sorted(set(knobs.values()) - {1}):
            names = tuple(name for name in knobs if knobs[name] == value and name not in free)
            if len(names) > 1 and (dimension := self._dimension(names, value)):
                found.append(dimension)
        if not any(dimension.in_inputs and dimension.own > 1 for dimension in found) and not self.task.limits:
            for value in sorted({size for shape in self.own.inputs for size in shape if size > 1}):
                if dimension := self._dimension((dimension_knob(value),), value):
                    found.append(dimension)
        return found

    def _dimension(self, names: tuple[str, ...], own: int) -> Dimension | None:
        for value in (own // 2, own * 2, own + 1) if own > 8 else (own * 2, own // 2, own + 1):
            sizes = self.task.resized(OWN, dict.fromkeys(names, value))
            other = self.measure(sizes) if sizes != OWN else None
            if other is None or [len(shape) for shape in other.inputs] != [len(shape) for shape in self.own.inputs]:
                continue
            in_inputs = other.inputs != self.own.inputs
            in_weights = other.weights != self.own.weights and len(other.weights) == len(self.own.weights)
            if not in_inputs and not (in_weights and own >= _SMALLEST_WEIGHT_SIZE):
                return None
            leading = in_inputs and other.inputs[0][:1] != self.own.inputs[0][:1]
            # Another input may be tied to a size of one by a literal, and would then be broadcast.
            untied = len(set(other.inputs)) > len(set(self.own.inputs))
            if own == 1 and not self.task.declared and (untied or not leading):
                return None
            return Dimension(names, own, leading, in_inputs, other.arguments != self.own.arguments)
        return None

    @property
    def batch(self) -> Dimension | None:
        return next((d for d in self.dimensions if d.leading and not d.in_constructor), None)

    @property
    def leading(self) -> Dimension | None:
        """The batch, or else a leading dimension that the constructor is told."""
        return self.batch or next((d for d in self.dimensions if d.leading), None)

    def change(self, sizes: Sizes, changes: Mapping[str, Any]) -> Sizes | None:
        changed = self.task.resized(sizes, changes)
        return changed if self.measure(changed) and not self._broadcasts(changed) else None

    def _broadcasts(self, sizes: Sizes) -> bool:
        """A table that is too short, such as a mask, is still taken if it has one entry. No model is built so."""
        ones = (d for d in self.dimensions if not d.in_inputs and d.of(sizes) == 1)
        return any(self.measure(self.task.resized(sizes, dimension.at(2))) is None for dimension in ones)

    def shrink(self, sizes: Sizes, budget: float, movable: Collection[Dimension], floor: int) -> Sizes:
        """Halve the largest movable dimension until the cost fits. Halving keeps what divides a size."""
        movable = list(movable)
        while movable and self.cost(sizes) > budget:
            dimension = max(movable, key=lambda d: d.of(sizes))
            value = dimension.of(sizes)
            smaller = next(
                (found for half in _halves(value, floor) if (found := self.change(sizes, dimension.at(half)))), None
            )
            if smaller is None or dimension.of(smaller) >= value:
                movable.remove(dimension)
            else:
                sizes = smaller
        return sizes

    def fit(self, sizes: Sizes, changes: Mapping[str, int], budget: float, slack: float = 2) -> Sizes | None:
        """Make these changes, and shrink the other dimensions towards the budget. `slack` times as much will do."""
        others = [d for d in self.dimensions if d.names[0] not in changes]
        # Costly sizes are slow even to measure, so the others give way first.
        growth = max((changes[d.names[0]] / max(1, d.of(sizes)) for d in self.dimensions if d not in others), default=1)
        smaller = sizes
        for floor in (16, 2):
            smaller = self.shrink(smaller, max(budget, QUICK / 2) / max(1, growth), others, floor)
        changed = self.change(smaller, changes)
        changed = self.change(sizes, changes) if changed is None else changed
        for floor in (16, 2):
            changed = None if changed is None else self.shrink(changed, budget, others, floor)
        return changed if changed is not None and self.cost(changed) <= slack * budget else None

    def ladder(self, budget: float) -> list[Sizes]:
        """Ever closer stand-ins for the task's own shape. The first fits the budget if anything does."""
        batch = [self.batch] if self.batch and self.batch.own <= 512 else []
        fewer = self.shrink(OWN, budget, batch, 4)
        rest = [d for d in self.dimensions if d not in batch]
        small = self.shrink(self.shrink(fewer, budget, rest, 8), budget, self.dimensions, 2)
        same_model = self.shrink(fewer, budget, [d for d in rest if not d.in_constructor], 8)
        whole_tiles = self.shrink(fewer, budget, rest, 128)
        same_rows = self.shrink(OWN, budget, rest, 16)
        one_axis = self.shrink(fewer, budget, [self.batch] if self.batch else [], 4)
        rungs = {small, same_model, whole_tiles, same_rows, one_axis, fewer, OWN}
        return sorted(rungs, key=lambda sizes: (max(self.cost(sizes), budget), sizes != small, sizes))


def _halves(value: int, floor: int) -> Iterator[int]:
    """Half the value; or a power of two, for a size whose half the reference refuses."""
    for half in dict.fromkeys((value // 2, 2 ** max(0, (value - 1).bit_length() - 1))):
        if floor <= half < value:
            yield half
