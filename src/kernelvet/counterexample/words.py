"""A shrunk trial in one line."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelvet.counterexample.symptom import Symptom, without_numbers
from kernelvet.counterexample.values import SIMPLIFIED
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial

_LISTED = 12  # elements of one tensor
_EXCEPTIONS = 4
_MOST_TENSORS = 6
_MOST_ELEMENTS = 2**20


def in_words(lab: Lab, trial: Trial, symptom: Symptom) -> str:
    return f"{_input(lab, trial)}; {outcome(trial, symptom)}"


def _input(lab: Lab, trial: Trial) -> str:
    probe = trial.probe
    measure = lab.sizer.measure(probe.sizes)
    if measure is None or measure.largest > _MOST_ELEMENTS:
        return trial.input
    inputs = lab.reference.make_inputs(probe)[probe.sizes, probe.sample]
    listings = [listing(name, tensor) for name, tensor in lab.reference.named(inputs).items() if tensor.numel()]
    shown = [text for text in listings if text][:_MOST_TENSORS]
    values = None if len(shown) == len(listings) else probe.values
    if values and values.name.startswith(SIMPLIFIED):
        values = replace(values, name=SIMPLIFIED)
    return "; ".join([lab.describe(replace(probe, values=values), inputs), *shown])


def listing(name: str, tensor: Tensor) -> str | None:
    """A tensor's values, if they are few or nearly all the same."""
    if tensor.is_complex():
        return None
    if tensor.numel() <= _LISTED:
        return f"{name} = {_nested(tensor.tolist(), tensor.dtype)}"
    wide = tensor.double() if tensor.is_floating_point() else tensor.long()
    usual = wide.flatten().nanmedian()
    odd = ((wide != usual) & ((wide == wide) | (usual == usual))).nonzero()
    if len(odd) > _EXCEPTIONS:
        return None
    but = [f"{name}{at} = {_nested(tensor[tuple(at)].item(), tensor.dtype)}" for at in odd.tolist()]
    return f"{name} is all {_nested(usual.item(), tensor.dtype)}{' but ' if but else ''}{', '.join(but)}"


def _nested(value: Any, dtype: torch.dtype) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_nested(item, dtype) for item in value)}]"
    if not isinstance(value, float):
        return str(value)
    texts = (f"{value:.{digits}g}" for digits in range(1, 17))
    short = next((t for t in texts if torch.tensor(float(t), dtype=torch.float64).to(dtype).item() == value), value)
    return repr(float(short)).removesuffix(".0")


def outcome(trial: Trial, symptom: Symptom) -> str:
    if symptom.kind == "changes":
        return f"changes {symptom.output}: {dict(trial.execution.changed)[symptom.output]}"
    if symptom.kind == "varies":
        return "calls on the same input give different bits"
    if symptom.kind == "strays":
        return next(stray for stray in trial.execution.strays if without_numbers(stray) == symptom.detail)
    mismatch = trial.comparison.wrong_dtype if symptom.kind == "dtype" else trial.comparison.mismatch
    if mismatch is None:
        return f"raises {trial.reason}" if symptom.kind == "raises" else trial.reason
    where = f"{mismatch.output} at {list(mismatch.index)}" if mismatch.index else mismatch.output
    return f"{where}: got {mismatch.got}, expected {mismatch.expected}"
