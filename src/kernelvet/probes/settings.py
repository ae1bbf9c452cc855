"""Other values for the constructor's arguments that are not sizes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from kernelvet.probes.shapes import ragged
from kernelvet.task.sizes import Sizer
from kernelvet.task.task import ARGUMENT, Sizes

_TINY = 1e-3
_AXIS = re.compile(r"[ _](dim|axis)$")
_WORDS = (("mean", "sum"), ("none", "tanh", "relu", "gelu", "sum"), ("zeros", "replicate"), ("nearest", "bilinear"))


def other_settings(sizer: Sizer, base: Sizes, budget: float) -> Iterator[Sizes]:
    """One change for each argument: the first that the reference takes. An axis is also changed to the first."""
    try:
        own, resized = sizer.task.settings(base), sizer.task.settings(ragged(sizer, base))
    except (TypeError, ValueError):
        return
    floats = [value for value in own.values() if type(value) is float]
    for knob, value in own.items():
        if repr(resized.get(knob)) != repr(value) or knob.removeprefix(ARGUMENT) in sizer.task.contract.fixed:
            continue
        for other in _near(value):
            # Bounds keep their order.
            crosses = type(value) is float and any((f < value) != (f < other) for f in floats if f != value)
            sizes = None if crosses and abs(value) >= _TINY else sizer.change(base, {knob: other})
            if sizes is not None and sizer.cost(sizes) <= max(budget, 4 * sizer.cost(base)):
                yield sizes
                break
        if _AXIS.search(knob) and (sizes := _first_axis(sizer, base, knob, value)):
            yield sizes


def _first_axis(sizer: Sizer, base: Sizes, knob: str, value: Any) -> Sizes | None:
    """None if the argument is a size that is only named like an axis."""
    before = sizer.measure(base)
    if before is None or type(value) is not int or not 0 < abs(value) <= max(map(len, before.inputs), default=0):
        return None
    sizes = sizer.change(base, {knob: 0})
    after = sizer.measure(sizes) if sizes else None
    return sizes if after and after.weights == before.weights and all(map(all, after.outputs)) else None


def _near(value: Any) -> list[Any]:
    """Values of the same sign and order, so that a slope stays under 1 and a divisor stays away from 0."""
    if type(value) is bool:
        return [not value]
    if type(value) is int:
        return (
            [value - 1, value + 1]
            if value < 0
            else [value + 1, *[value // 2] * (value > 0), 2 * value + 2 * (not value)]
        )
    if type(value) is float:
        return [0.0625] if abs(value) < _TINY else [float(f"{value * factor:.6g}") for factor in (0.75, 1.25)]
    if type(value) is str:
        return [word for words in _WORDS if value in words for word in words if word != value]
    if type(value) is tuple and value and all(type(item) is int for item in value):
        return [(*value[:-1], other) for other in _near(value[-1])]
    return []
