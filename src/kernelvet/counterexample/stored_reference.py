"""A task's reference that answers one probe from a stored run, and every other probe as usual."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from kernelvet.counterexample.record import Run
from kernelvet.judge.reference import Prepared, Reference
from kernelvet.oracle.noise import Model
from kernelvet.probes.layouts import Layout
from kernelvet.probes.probe import Call, Probe
from kernelvet.probes.values import Pattern
from kernelvet.task.task import OWN, Sizes, Task
from kernelvet.tensors import differing, map_tensors, tensors_in

_FIRST_SAMPLE = 10**6  # beyond any that a gate draws


class StoredReference(Reference):
    def __init__(self, task: Task, run: Run, seed: int, device: str) -> None:
        self.stored = run
        self._calls: dict[int, Call] = {}  # by sample
        self._sizes: Sizes | None = None
        super().__init__(task, seed, device)
        self.construction_seed = run.seed
        for position, call in enumerate(run.calls):
            # Sizes only tell the call's cost here, so a release that names them otherwise loses nothing.
            sizes = self.sizer.change(OWN, call.sizes) or OWN
            self._calls[_FIRST_SAMPLE + position] = Call(sizes, _FIRST_SAMPLE + position, training=call.training)
        *earlier, last = self._calls.values()
        self._sizes = (earlier[0] if earlier else last).sizes
        self._slots.clear()
        seeded = super().weights(self._sizes, frozenset())
        self.probe = Probe(
            last.sizes,
            _pattern(run.values),
            dtype=run.cast[1] if run.cast else None,
            weights=any(name in seeded and differing(seeded[name], value) for name, value in run.weights.items()),
            sample=last.sample,
            earlier=tuple(earlier),
            gradients=run.gradients is not None,
            training=run.training,
            config=run.config,
            tune=run.tune,
            layout=_StoredLayout(run) if any(call.laid for call in run.calls) else None,
            filler=run.filler,
        )

    def _stored_call(self, call: Call) -> Any:
        return self.stored.calls[list(self._calls).index(call.sample)] if call.sample in self._calls else None

    def init_args(self, sizes: Sizes) -> tuple[list[Any], dict[str, Any]]:
        return (self.stored.args, self.stored.kwargs) if sizes == self._sizes else super().init_args(sizes)

    def weights(self, sizes: Sizes, changed: frozenset[str], scale: float = 1.0) -> dict[str, torch.Tensor]:
        values = super().weights(sizes, changed, scale)
        kept = self.stored.weights if sizes == self._sizes else {}
        return values | {name: kept[name] for name in changed if name in kept}

    def make_inputs(self, probe: Probe, calls: tuple[Call, ...] = ()) -> dict[tuple[Sizes, int], list[Any]]:
        calls = calls or probe.calls
        if not all(map(self._stored_call, calls)):
            return super().make_inputs(probe, calls)
        return {(call.sizes, call.sample): self._stored_call(call).inputs for call in calls}

    def cast(self, probe: Probe) -> tuple[torch.dtype, torch.dtype] | None:
        stored = self.stored.cast
        return (stored[0], stored[1]) if stored and probe.dtype == stored[1] else super().cast(probe)

    def call_seed(self, call: Call) -> int:
        return int(stored.seed) if (stored := self._stored_call(call)) else super().call_seed(call)

    def power(self, probe: Probe, prepared: Prepared, changed: frozenset[str], model: Model) -> bool:
        """The stored input has already told a wrong kernel from a right one."""
        return probe.sample in self._calls or super().power(probe, prepared, changed, model)

    def gradient_request(self, count: int, names: Mapping[str, str], own_only: bool) -> dict[str, Any]:
        request = super().gradient_request(count, names, own_only)
        return request | {"seed": self.stored.gradients.seed} if self.stored.gradients else request


class _StoredLayout(Layout):
    """The stored views, whatever made them."""

    def __init__(self, run: Run) -> None:
        views = {id(a): b for call in run.calls for a, b in zip(tensors_in(call.inputs), tensors_in(call.laid))}
        super().__init__("as stored", lambda tensor: views.get(id(tensor), tensor), offset=max(run.offsets, default=0))
        self._offsets = run.offsets

    def chosen(self, arguments: list[Any], laid: int | None) -> list[bool]:
        return [bool(offset) for offset in self._offsets]

    def applied(self, arguments: list[Any], laid: int | None) -> list[Any]:
        return list(map_tensors(self.lay, arguments))


def _pattern(kind: str) -> Pattern | None:
    """It paints nothing, and only tells the oracle what kind of values it is given."""
    if kind == "own":
        return None
    flags = {"ordinary": kind == "ordinary", "finite": kind != "non-finite", "integer": kind == "integer"}
    return Pattern("the stored values", lambda canvas: canvas.drawn, keeps_range=True, **flags)
