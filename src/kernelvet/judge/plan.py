"""How one probe gives both models the same weights."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from kernelvet.construction import Slot
from kernelvet.judge.reference import Reference
from kernelvet.probes.probe import Probe
from kernelvet.task import weights


@dataclass(frozen=True)
class Plan:
    changed: frozenset[str] = frozenset()  # the reference's tensors that get other values
    overrides: dict[int, torch.Tensor] = field(default_factory=dict)  # of the candidate's slots
    names: dict[str, str] = field(default_factory=dict)  # the candidate's name for each weight that has a gradient
    other_ways: int = 0
    certain: bool = True


def plan_for(
    probe: Probe, reference: Reference, matching: weights.Matching, way: int, theirs: list[Slot], ours: list[Slot]
) -> Plan:
    """`theirs` are the reference's slots and `ours` the candidate's. `way` picks one of the ways to pair them."""
    sizes = probe.calls[0].sizes
    ways, forced = weights.settable(matching, theirs, ours)
    targets = ways[min(way, len(ways) - 1)]
    names = {name: t.name for name, t in targets.items() if t.name and not t.transposed}
    shapes = {slot.name: slot.shape for slot in ours}
    names = {s.name: names[s.name] for s in theirs if s.name in names and s.shape == shapes[names[s.name]]}
    known = targets.keys() | weights.dropped(targets, theirs, ours)
    changed = reference.trainable(sizes) & known if probe.weights else frozenset[str]()
    linked = weights.linked_targets(matching, ours)
    chosen = {name: target for name, target in targets.items() if name in changed or name in linked}
    overrides = weights.overrides(chosen, reference.weights(sizes, changed, probe.weight_scale)) if chosen else {}
    if not (probe.weights or probe.gradients):
        return Plan(overrides=overrides)
    return Plan(changed, overrides, names if probe.gradients else {}, len(ways) - 1, forced)
