"""Making a failing probe's values simpler. Only the task's draws change, so what it builds on them keeps its form."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from kernelvet.counterexample.search import Search
from kernelvet.probes.probe import Probe
from kernelvet.probes.values import Canvas, Pattern
from kernelvet.tensors import as_bytes, differing

SIMPLIFIED = "simplified values"

_MOST_ELEMENTS = 2**20
_MOST_MISSES = 24  # in one draw, after which its other elements are taken to matter

Draws = Mapping[int, Tensor]  # by index, as a pattern would paint them


def simplify_values(search: Search) -> None:
    probe = search.probe
    measure = search.lab.sizer.measure(probe.sizes)
    if probe.earlier or (probe.values and probe.values.integer) or search.symptom.kind == "imprecise":
        return
    if measure is None or sum(map(math.prod, measure.inputs)) > _MOST_ELEMENTS:
        return
    editor = _Editor(search)
    for index in editor.failing:
        editor.clear(index)
    for index in editor.failing:
        any(editor.edit(index, simpler) for simpler in (_units, _whole, _digits(1), _digits(2), _digits(3)))


class _Editor:
    """Each edit is also made to the task's own values, where those pass. If it breaks them, it is another fault."""

    def __init__(self, search: Search) -> None:
        self.search = search
        plain = replace(search.probe, values=None, target=None)
        own = _painted(search, replace(plain, values=Pattern("its own values", lambda c: c.drawn, keeps_range=True)))
        self.failing = {**own, **_painted(search, search.probe)}
        self.passing = own if own and search.probe.values and search.sound(plain) else None

    def edit(self, index: int, change: Callable[[Tensor], Tensor]) -> bool:
        failing = {**self.failing, index: change(self.failing[index])}
        if not differing(failing[index], self.failing[index]):
            return True
        passing = self.passing and {**self.passing, index: change(self.passing[index])}
        if not self.search.attempt(self._probe(failing), self._probe(passing) if passing else None):
            return False
        self.failing, self.passing = failing, passing
        return True

    def _probe(self, draws: Draws) -> Probe:
        return replace(self.search.probe, values=fixed(draws), target=None)

    def clear(self, index: int) -> None:
        """Zero as many elements as can be, by halves. A part that cannot go is split at once, to find a culprit."""
        pending, misses = [self.failing[index].flatten().ne(0).nonzero().flatten()], 0
        while pending and misses < _MOST_MISSES:
            part = pending.pop(0 if misses > _MOST_MISSES // 2 and len(pending) > 2 else -1)
            if not self.edit(index, _zeroed(part)):
                misses += 1
                pending += part.chunk(2) if len(part) > 1 else []


def _painted(search: Search, probe: Probe) -> dict[int, Tensor]:
    """What the probe's pattern paints over each draw. A draw that keeps its range is given as a share of it."""
    inputs, pattern, seen = search.lab.reference.inputs, probe.values, {}
    if pattern is None:
        return {}
    free = {source.index for source in inputs.sources if source.free}

    def paint(canvas: Canvas) -> Tensor:
        values, draw = pattern.paint(canvas), canvas.draw
        kept = values.double().expand(canvas.drawn.shape)
        if draw.index not in free and draw.low is not None and draw.high is not None:
            kept = torch.where(values == canvas.drawn, (kept - draw.low) / (draw.high - draw.low), kept)
        seen[draw.index] = kept.clone()
        return values

    inputs.make(replace(probe, values=replace(pattern, paint=paint)), probe.calls[-1])
    return seen


def fixed(draws: Draws) -> Pattern:
    """A pattern of these very values. Its name, by which probes are told apart, holds their digest."""
    digest = hashlib.sha256()
    for index, values in sorted(draws.items()):
        digest.update(f"{index}{values.shape}".encode() + as_bytes(values).numpy().tobytes())

    def paint(canvas: Canvas) -> Tensor:
        values = draws.get(canvas.draw.index)
        return canvas.drawn if values is None else window(values, canvas.drawn.shape)

    finite = all(bool(values.isfinite().all()) for values in draws.values())
    return Pattern(f"{SIMPLIFIED} {digest.hexdigest()[:12]}", paint, keeps_range=True, finite=finite)


def window(values: Tensor, shape: torch.Size) -> Tensor:
    """The values at another shape: repeated along a longer axis, and cut from the first non-zero along a shorter."""
    if values.dim() != len(shape):
        return window(values.flatten(), torch.Size([shape.numel()])).reshape(shape)
    for axis, wanted in enumerate(shape):
        length, used = values.shape[axis], values.ne(0).nonzero()[:, axis]
        start = max(0, min(int(used.min()), length - wanted)) if len(used) else 0
        values = values.index_select(axis, (start + torch.arange(wanted)) % length)
    return values


def _zeroed(places: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda values: values.flatten().index_fill(0, places, 0.0).reshape(values.shape)


def _units(values: Tensor) -> Tensor:
    return torch.where(values.isfinite(), values.sign(), values)


def _whole(values: Tensor) -> Tensor:
    return _digits(1)(values).round() + 0.0  # Adding zero turns -0 into 0.


def _digits(count: int) -> Callable[[Tensor], Tensor]:
    def rounded(values: Tensor) -> Tensor:
        step = 10.0 ** (values.abs().log10().floor() + 1 - count)
        return torch.where(step.isfinite() & (step > 0), (values / step).round() * step, values)

    return rounded
