"""The oracle's judgement of one output, as two tensors that a script can compare with."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from kernelvet.judge.reference import Prepared
from kernelvet.oracle.compare import GROSS, rivals, with_own_error
from kernelvet.oracle.noise import EARLY_FLUSH, Model
from kernelvet.oracle.threshold import THRESHOLD

_RUNS = 32
_RUNS_IF_LARGE = 8
_LARGE = 2**22  # elements in the reference's trace


def tolerance(prepared: Prepared, name: str, model: Model) -> tuple[Tensor, Tensor]:
    """The right values, and the error that each may have. It is infinite where any result will do.

    Flushing is allowed for as the judge does: an early flush excuses no gross error.
    """
    expected, allowed = _tolerance(prepared, name, replace(model, flush=1))
    if not expected.is_floating_point() or not (finite := expected[expected.isfinite()]).numel():
        return expected, allowed
    early = _tolerance(prepared, name, replace(model, flush=EARLY_FLUSH))[1]
    typical = finite.norm().item() / math.sqrt(finite.numel())
    return expected, torch.maximum(allowed, early.clamp(max=GROSS * typical))


def _tolerance(prepared: Prepared, name: str, model: Model) -> tuple[Tensor, Tensor]:
    expectation = prepared.expectation
    runs = _RUNS if expectation.size < _LARGE else _RUNS_IF_LARGE
    band = expectation.band(model, runs)
    centre, noise = band.centre[name], band.noise(name)
    if not centre.is_floating_point():
        return centre.long(), torch.where(noise.isfinite(), 0.0, math.inf).double()
    native, dtype = expectation.native[name], expectation.dtypes[name].to_real()
    noise = with_own_error(noise, centre, native)
    allowed = noise * torch.where(rivals(noise, centre), THRESHOLD**2, THRESHOLD)
    rounded = centre.to(dtype).double()
    free = rounded.isfinite() & (~native.isfinite() | (centre.abs() + allowed > torch.finfo(dtype).max))
    if prepared.nan_input:
        free |= rounded.isnan() & ~expectation.band(replace(model, zeros_win=True), 0).centre[name].isnan()
    else:
        free |= rounded.isnan()
    return torch.where(rounded.isfinite(), centre, rounded), allowed.masked_fill(free, math.inf)
