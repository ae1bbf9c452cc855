"""Planning a batch so long that a tensor passes 2^31 elements. It repeats a short one, whose answer is known."""

from __future__ import annotations

import math
from typing import Any

from kernelvet.hardware import huge_probe_bytes
from kernelvet.task.sizes import Sizer
from kernelvet.task.task import Sizes
from kernelvet.tensors import INT32_END, tensors_in

PERIOD = 7  # entries in the short batch. No power of two is a multiple of it, so a wrapped index finds other values.


def batch_size(sizer: Sizer, sizes: Sizes) -> int | None:
    """The least whose last PERIOD entries lie past the limit, in the tensor that grows fastest with the batch."""
    growth = max(_growths(sizer, sizes))
    return PERIOD * (-(-INT32_END // growth) + 1) if growth > 0 else None


def _growths(sizer: Sizer, sizes: Sizes) -> tuple[int, int]:
    """What PERIOD more entries add: at most to an input or an output, and to the largest tensor that is made."""
    longer = sizer.change(sizes, sizer.leading.at(2 * PERIOD)) if sizer.leading else None
    if longer is None or not (short := sizer.measure(sizes)) or not (long := sizer.measure(longer)):
        return 0, 0
    pairs = zip(short.inputs + short.outputs, long.inputs + long.outputs)
    return max((math.prod(b) - math.prod(a) for a, b in pairs), default=0), long.made - short.made


def fused(sizer: Sizer, sizes: Sizes) -> Sizes | None:
    """Other sizes of the same model at which no intermediate outgrows the inputs and outputs, if one does at these.

    A fused kernel never stores it, as attention does not its scores, and so would index nothing past the limit.
    """
    outer, inner = _growths(sizer, sizes)
    if inner <= outer:
        return None
    for dimension in (d for d in sizer.dimensions if not d.in_constructor and d != sizer.batch):
        length = dimension.of(sizes) * outer // inner
        if length > 1 and (shorter := sizer.change(sizes, dimension.at(length))):
            ends, largest = _growths(sizer, shorter)
            if ends >= largest:
                return shorter
    return None


def stacked(sizer: Sizer, sizes: Sizes) -> list[bool]:
    """Which inputs grow with the leading dimension. Empty unless they only get more entries, at a steady cost."""
    lengths = [sizer.task.resized(sizes, sizer.leading.at(n * PERIOD)) for n in (1, 2, 3)] if sizer.leading else []
    measures = [measure for measure in map(sizer.measure, lengths) if measure]
    if len(measures) < 3:
        return []
    one, two, three = measures
    pairs = list(zip(one.inputs, two.inputs))
    if one.steps != three.steps or three.cost - two.cost > 1.01 * (two.cost - one.cost):
        return []
    return [a != b for a, b in pairs] if all(a == b or (a[0], a[1:]) == (PERIOD, b[1:]) for a, b in pairs) else []


def rows(sizer: Sizer, sizes: Sizes, sample: tuple[int, list[int]] | None) -> tuple[int, list[int]]:
    """The batch size, and for each entry of the short batch a place where it recurs: most at the very end."""
    total = batch_size(sizer, sizes)
    assert total is not None
    starts = [0, total // PERIOD * 3 // 4 * PERIOD, *[total - PERIOD] * (PERIOD - 2)]
    return total, [starts[entry] + entry for entry in (sample[1] if sample else range(PERIOD))]


def bytes_needed(request: dict[str, Any]) -> int:
    """About how much of the device's memory the request takes."""
    floats = [tensor.element_size() for tensor in tensors_in(request["inputs"]) if tensor.is_floating_point()]
    return huge_probe_bytes(max(floats, default=4), far=request["watch"] == "far")
