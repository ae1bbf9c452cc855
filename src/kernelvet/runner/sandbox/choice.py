"""Finding the layers under which a runner starts on this machine, once for each kind of runner."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from kernelvet.runner.execution import Execution
from kernelvet.runner.sandbox.layers import LAYERS

START_SECONDS = 120.0

# Starts a runner under the layers, within the seconds, and runs no candidate in it.
Start = Callable[[list[str], float], Execution]


class Refused(Exception):
    def __init__(self, reasons: dict[str, str]) -> None:
        """The kernel refused these layers."""
        super().__init__("; ".join(f"{layer}: {reason}" for layer, reason in reasons.items()))
        self.reasons = reasons


@dataclass
class Choice:
    absent: dict[str, str] = field(default_factory=dict)  # a layer, and why it is left off

    @property
    def layers(self) -> list[str]:
        return [layer for layer in LAYERS if layer not in self.absent]


_settled: dict[Hashable, Choice] = {}
_settling = threading.Lock()


def start_confined(kind: Hashable, start: Start) -> tuple[Execution, Choice]:
    """Once a runner of this kind has started, no layer is given up, so spoiling a start gains nothing."""
    with _settling:
        if kind not in _settled:
            started, choice = _search(start)
            if started.status == "ok":
                _settled[kind] = choice
            return started, choice
    return _attempt(start, _settled[kind].layers, START_SECONDS), _settled[kind]


def _search(start: Start) -> tuple[Execution, Choice]:
    choice = Choice()
    while True:
        try:
            started = start(choice.layers, START_SECONDS)
            break
        except Refused as refusal:
            choice.absent.update(refusal.reasons)
    if started.status in ("ok", "unjudged"):  # A device that is out of memory is no layer's doing.
        return started, choice
    began = time.monotonic()
    if (bare := start([], START_SECONDS)).status != "ok":
        return bare, choice
    seconds = 10 + 3 * (time.monotonic() - began)
    kept: list[str] = []
    for layer in choice.layers:
        tried = _attempt(start, [*kept, layer], seconds)
        if tried.status == "unjudged":
            return tried, choice
        if tried.status == "ok":
            kept.append(layer)
        else:
            choice.absent[layer] = tried.message
    return _attempt(start, kept, START_SECONDS), choice


def _attempt(start: Start, layers: list[str], seconds: float) -> Execution:
    try:
        return start(layers, seconds)
    except Refused as refusal:
        return Execution("internal", f"the runner cannot be confined ({refusal})")
