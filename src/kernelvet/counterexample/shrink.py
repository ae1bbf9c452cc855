"""Shrinking a failing trial: fewer circumstances, a smaller shape, simpler values, until nothing helps."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import replace

from kernelvet.counterexample.search import OutOfTime, Search
from kernelvet.counterexample.sizes import shrink_sizes
from kernelvet.counterexample.values import simplify_values
from kernelvet.probes.probe import Probe

_ROUNDS = 3
_NOT_CIRCUMSTANCES = ("sizes", "values", "target", "sample", "laid")


def shrink(search: Search) -> None:
    """`search.best` is the simplest trial so far, however this ends."""
    with contextlib.suppress(OutOfTime):
        search.choose_controls()
        for _ in range(_ROUNDS):
            before = search.probe
            shrink_sizes(search)
            _drop_circumstances(search)
            simplify_values(search)
            if search.probe == before:
                break


def _drop_circumstances(search: Search) -> None:
    """Other weights, another mode or dtype, earlier calls and the like, where the fault does not need them."""
    usual = Probe()
    for name in (field.name for field in dataclasses.fields(Probe) if field.name not in _NOT_CIRCUMSTANCES):
        if getattr(search.probe, name) != getattr(usual, name):
            search.attempt(replace(search.probe, **{name: getattr(usual, name)}))
    for position in reversed(range(len(search.probe.earlier))):
        earlier = search.probe.earlier
        search.attempt(replace(search.probe, earlier=earlier[:position] + earlier[position + 1 :]))
