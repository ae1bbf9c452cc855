"""The standard test, taken by answers that compute nothing, as near the task's own size as is affordable."""

from __future__ import annotations

import math
from typing import Any

import torch

from kernelvet.judge.reference import Reference
from kernelvet.oracle.expectation import Outputs
from kernelvet.probes.probe import Call, Probe
from kernelvet.survey.figures import change, extent, largest, least_tolerance
from kernelvet.survey.result import INSENSITIVE, Scope, Trials
from kernelvet.task.task import Sizes
from kernelvet.tensors import tensors_in

_FIVE_TRIALS = {"cpu": 2**24, "cuda": 2**28}  # in the units of `Measure.cost`
_FEWEST_SIGNS = 32  # elements that must all be positive before chance is ruled out


def run_trials(reference: Reference, scope: Scope, sizes: Sizes, stateful: bool) -> Trials:
    """The first draw is not a trial: the wrong answers are made from it."""
    count = 5 if reference.sizer.cost(sizes) <= _FIVE_TRIALS[reference.device] else 2
    calls = tuple(Call(sizes, sample) for sample in range(count + 1))
    inputs = reference.make_inputs(Probe(sizes), calls)

    def run(calls: tuple[Call, ...], changed: frozenset[str] = frozenset()) -> list[Outputs]:
        """Every call starts from the constructor's state and the same random numbers."""
        groups = [(call,) for call in calls] if stateful else [calls]
        runs = (reference.run(Probe(sizes), reference.device, inputs, calls=g, changed=changed) for g in groups)
        return [outputs for group in runs for outputs in group]

    seen, *tried = run(calls)
    zeros, constant = dict.fromkeys(seen, 0.0), {name: _middle(tensor) for name, tensor in seen.items()}
    tolerances = {
        "zeros": max(least_tolerance(right, zeros) for right in tried),
        "constant": max(least_tolerance(right, constant) for right in tried),
        "stale_output": max(least_tolerance(right, seen) for right in tried),
        "own_input": _as_output(tried, [inputs[sizes, call.sample] for call in calls[1:]]),
    }
    outputs = tensors_in(tried)
    moved, other_weights = max(change(seen, other) for other in tried), None
    if moved < INSENSITIVE and (trainable := reference.trainable(sizes)):
        other_weights = change(*run(calls[:2], trainable))
    return Trials(
        scope=scope,
        sizes=dict(sizes),
        count=count,
        tolerances={name: least if least < math.inf else None for name, least in tolerances.items()},
        largest=max(map(largest, outputs)),
        non_finite=sum(extent(tensor)[2] for tensor in outputs) / max(1, sum(tensor.numel() for tensor in outputs)),
        input_change=moved,
        input_change_other_weights=other_weights,
        never_negative=_never_negative(reference, list(inputs.values())),
    )


def _middle(tensor: torch.Tensor) -> float:
    low, high, _ = extent(tensor)
    return low / 2 + high / 2 if tensor.is_floating_point() or tensor.is_complex() else (low + high) // 2


def _as_output(outputs: list[Outputs], inputs: list[list[Any]]) -> float:
    """The least tolerance at which each output is one of the inputs."""

    def least(name: str, position: int) -> float:
        pairs = zip(outputs, map(tensors_in, inputs))
        return max(
            least_tolerance({name: right[name]}, {name: given[position].to(right[name].device)})
            if name in right and position < len(given) and given[position].shape == right[name].shape
            else math.inf
            for right, given in pairs
        )

    positions = range(len(tensors_in(inputs[0])))
    return max(min((least(name, position) for position in positions), default=math.inf) for name in outputs[0])


def _never_negative(reference: Reference, draws: list[list[Any]]) -> dict[str, tuple[float, float]]:
    drawn: dict[str, list[torch.Tensor]] = {}
    for arguments in draws:
        for name, tensor in reference.named(arguments).items():
            if tensor.is_floating_point():
                drawn.setdefault(name, []).append(tensor)
    found = {}
    for name, tensors in drawn.items():
        lows, highs, others = zip(*map(extent, tensors))
        negative = min(lows) < 0 or (any(others) and any(bool(t.float().isneginf().any()) for t in tensors))
        if not negative and sum(tensor.numel() for tensor in tensors) >= _FEWEST_SIGNS:
            found[name] = (min(lows), max(highs))
    return found
