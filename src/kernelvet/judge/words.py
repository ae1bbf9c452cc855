"""Putting a probe into words."""

from __future__ import annotations

from typing import Any

from kernelvet.judge.reference import Reference
from kernelvet.probes.probe import STREAMED, Probe
from kernelvet.tensors import dtype_name


def describe(reference: Reference, probe: Probe, inputs: list[Any] | None) -> str:
    named = reference.named(inputs or [])
    tensors = [f"{name}: {dtype_name(tensor.dtype)}{list(tensor.shape)}" for name, tensor in named.items()]
    sizes = ", ".join(f"{name} = {value}" for name, value in probe.sizes) or "the task's own sizes"
    parts = [f"{', '.join(tensors)} ({sizes})" if tensors else sizes]
    if probe.values:
        sources = [s for s in reference.inputs.targets(probe.values) if probe.target in (None, s.index)]
        parts.append(f"{' and '.join(dict.fromkeys(s.name for s in sources))} with {probe.values.name}")
    if probe.layout:
        chosen = probe.layout.chosen(inputs, probe.laid) if inputs and not probe.layout.repeats else []
        laid = [name for index, name in enumerate(named) if index == probe.laid or chosen[index : index + 1] == [True]]
        parts.append(f"{' and '.join(laid) or 'the inputs'} {probe.layout.name}")
    for applies, text in (
        (probe.weights, "random weights" + f" times {probe.weight_scale:g}" * (probe.weight_scale != 1)),
        (probe.training is not None, "train mode" if probe.training else "eval mode"),
        (probe.watch in STREAMED and reference.device == "cuda", "on a busy stream"),
        (probe.watch == "far", "the last entry 2^31 elements from the first"),
        (probe.config, f"autotune config {probe.config}"),
        (probe.tune, "first call autotuning"),
        (probe.earlier, f"call {len(probe.calls)} of one model"),
        (len({call.training for call in probe.calls} - {None}) > 1, "the earlier calls in the other mode"),
    ):
        if applies:
            parts.append(text)
    return "; ".join(parts)
