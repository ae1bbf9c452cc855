"""State and randomness: what makes one call of a reference differ from the next."""

from __future__ import annotations

from typing import Any

import torch

from kernelvet import calling
from kernelvet.construction import model_tensors
from kernelvet.judge.reference import Reference
from kernelvet.probes.probe import Call, Probe
from kernelvet.probes.values import SIGNED
from kernelvet.survey.figures import change
from kernelvet.survey.result import Calls
from kernelvet.task.task import Sizes, cuda_as
from kernelvet.tensors import differing, map_tensors, seed_all, tensors_in


def compare_calls(reference: Reference, sizes: Sizes) -> Calls:
    probe, call = Probe(sizes), Call(sizes)
    first, again = reference.run(probe, "cpu", calls=(call, call))
    rerolled = reference.run(probe, "cpu", calls=(Call(sizes, roll=1),))[0] if reference.random else first
    state, changed = _written(reference, probe)
    if reference.inputs.targets(SIGNED):  # An in-place ReLU leaves positive inputs as they are.
        changed += _written(reference, Probe(sizes, SIGNED), optional=True)[1]
    names = [reference.task.argument_name(index) for index in sorted(set(changed))]
    return Calls(dict(sizes), change(first, again), change(first, rerolled), reference.random_in_eval, state, names)


def _written(reference: Reference, probe: Probe, optional: bool = False) -> tuple[list[str], list[int]]:
    """The names of the model's tensors, and the positions of the arguments, that one call changes."""
    try:
        inputs = reference.inputs.make(probe, Call(probe.sizes))
        copies = map_tensors(torch.Tensor.clone, inputs)
        seed_all(reference.construction_seed, "cpu")
        with cuda_as("cpu"):
            model = reference.task.variant(probe.sizes).model()
            before = {name: tensor.clone() for name, tensor in _held(model).items()}
            calling.forward(model, copies)
    except Exception:
        if optional:
            return [], []
        raise
    state = [name for name, tensor in _held(model).items() if name in before and differing(before[name], tensor)]
    pairs = enumerate(zip(inputs, copies))
    return state, [index for index, (old, new) in pairs if any(map(differing, tensors_in(old), tensors_in(new)))]


def _held(model: Any) -> dict[str, torch.Tensor]:
    return {name: t.detach() for name, t, _ in model_tensors(model) if not torch.nn.parameter.is_lazy(t)}
