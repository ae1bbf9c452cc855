"""Putting a probe into words."""

from __future__ import annotations

from typing import Any

import torch

from kernelvet.judge.reference import Reference
from kernelvet.probes.probe import Probe
from kernelvet.tensors import dtype_name, leaves


def describe(reference: Reference, probe: Probe, inputs: list[Any] | None) -> str:
    task = reference.task
    tensors = [
        f"{task.argument_name(index)}{path}: {dtype_name(leaf.dtype)}{list(leaf.shape)}"
        for index, argument in enumerate(inputs or [])
        for path, leaf in leaves(argument)
        if isinstance(leaf, torch.Tensor)
    ]
    sizes = ", ".join(f"{name} = {value}" for name, value in probe.sizes) or "the task's own sizes"
    parts = [f"{', '.join(tensors)} ({sizes})" if tensors else sizes]
    if probe.values:
        sources = [s for s in reference.inputs.targets(probe.values) if probe.target in (None, s.index)]
        parts.append(f"{' and '.join(dict.fromkeys(s.name for s in sources))} with {probe.values.name}")
    if probe.layout:
        names = [tensor.partition(":")[0] for tensor in tensors]
        chosen = probe.layout.chosen(inputs, probe.laid) if inputs and not probe.layout.repeats else []
        laid = [name for index, name in enumerate(names) if index == probe.laid or chosen[index : index + 1] == [True]]
        parts.append(f"{' and '.join(laid) or 'the inputs'} {probe.layout.name}")
    for applies, text in (
        (probe.weights, "random weights"),
        (probe.training is not None, "train mode" if probe.training else "eval mode"),
        (probe.watch in ("stream", "held back") and reference.device == "cuda", "on a busy stream"),
        (probe.config, f"autotune config {probe.config}"),
        (probe.tune, "first call autotuning"),
        (probe.earlier, f"call {len(probe.calls)} of one model"),
        (len({call.training for call in probe.calls} - {None}) > 1, "the earlier calls in the other mode"),
    ):
        if applies:
            parts.append(text)
    return "; ".join(parts)
