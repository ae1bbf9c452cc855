"""Making a failing probe's shape smaller."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kernelvet.counterexample.search import Search
from kernelvet.probes.probe import Probe
from kernelvet.task.draws import axis_knob
from kernelvet.task.sizes import Dimension

_MOST_AXES = 8


def shrink_sizes(search: Search) -> None:
    """All the dimensions at once, which matters most where each shape is compiled anew; then each alone."""
    dimensions, base = _dimensions(search), search.lab.base.sizes
    _try(search, {d: d.of(base) for d in dimensions if d.of(base) < d.of(search.probe.sizes)})
    for cap in (2, 4, 16, 64) if len(dimensions) > 1 else ():
        if _try(search, {d: cap for d in dimensions if d.of(search.probe.sizes) > cap}):
            break
    for dimension in sorted(dimensions, key=lambda d: -d.of(search.probe.sizes)):
        _lower(search, dimension)
    for dimension in dimensions:
        _find_threshold(search, dimension)


def _dimensions(search: Search) -> list[Dimension]:
    axes = {axis_knob(axis) for axis in range(_MOST_AXES)}
    alone = [Dimension((name,), size, False, True, False) for name, size in search.probe.sizes if name in axes]
    return [*search.lab.sizer.dimensions, *alone]


def _lower(search: Search, dimension: Dimension) -> None:
    """Bisect over the powers of two. One more than each is tried too, for a fault that needs a partial block."""
    if any(size < dimension.of(search.probe.sizes) and _try(search, {dimension: size}) for size in (1, 2, 3)):
        return
    low, high = 1, dimension.of(search.probe.sizes).bit_length()
    while high - low > 1:
        middle = (low + high) // 2
        sizes = [size for size in (2**middle, 2**middle + 1) if size < dimension.of(search.probe.sizes)]
        if not sizes or any(_try(search, {dimension: size}) for size in sizes):
            high = middle
        else:
            low = middle


def _find_threshold(search: Search, dimension: Dimension) -> None:
    """For a fault that starts at some size between two powers of two."""
    high = dimension.of(search.probe.sizes)
    if high < 6 or not _try(search, {dimension: high - 1}):
        return
    low, high = high // 2, high - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _try(search, {dimension: middle}) else (middle, high)


def _try(search: Search, changes: Mapping[Dimension, int]) -> bool:
    search.check_time()
    probe = _resized(search, search.probe, changes) if changes else None
    return probe is not None and search.attempt(probe)


def _resized(search: Search, probe: Probe, changes: Mapping[Dimension, int]) -> Probe | None:
    """An earlier call follows in the dimensions where it was as large as the last."""
    found = []
    for call in probe.calls:
        shared = [d for d in changes if d.of(call.sizes) == d.of(probe.sizes)]
        sizes = search.lab.sizer.change(call.sizes, {name: changes[d] for d in shared for name in d.names})
        if sizes is None or search.lab.sizer.cost(sizes) > search.lab.sizer.cost(call.sizes):
            return None
        found.append(replace(call, sizes=sizes))
    return replace(probe, sizes=found[-1].sizes, earlier=tuple(found[:-1]))
