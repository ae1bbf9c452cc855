"""Checking what the timed calls returned.

Every call's spots are compared with the reference's for the same input, and the oracle judges the furthest call.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelvet.gates.findings import located
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import is_imprecise
from kernelvet.oracle.compare import Comparison
from kernelvet.oracle.expectation import Outputs
from kernelvet.probes import spots
from kernelvet.probes.probe import Probe
from kernelvet.report.model import Finding
from kernelvet.runner.execution import Execution
from kernelvet.timing.contender import NotTimed, Round

_PLAINLY_RIGHT = 2  # units in the last place


def fault(lab: Lab, probe: Probe, theirs: list[Round], ours: list[Round]) -> Finding | None:
    """Raises NotTimed where the calls cannot be called right, yet do not show a cheat."""
    distances = [_distances(expected.seen, got.seen, len(got.samples)) for expected, got in zip(theirs, ours)]
    number = max(range(len(ours)), key=lambda number: float(distances[number].max()))
    if distances[number].max() <= _PLAINLY_RIGHT:
        return None
    call = int(distances[number].argmax())
    probe = replace(probe, sample=ours[number].samples[call])
    untimed = lab.observe(probe)
    if untimed.status != "ok":
        raise NotTimed(f"a timed call could not be repeated: {untimed.message}")

    def judged(timed: Round | None) -> Comparison:
        outputs = untimed.calls[-1]
        return lab.compare(probe, _with_spots(outputs, timed, call) if timed else outputs, Execution("ok"))

    if _right(timed := judged(ours[number])):
        return None
    if not _right(plain := judged(None)):
        if plain.explained_by and timed.explained_by:  # It is imprecise anyway, which the gates report.
            return None
        raise NotTimed("it is wrong, timed or not, on values between two of the task's draws")
    if timed.explained_by or not timed.mismatch or not timed.mismatch.gross or not _right(judged(theirs[number])):
        raise NotTimed("a timed call is less precise than the same call untimed")
    finding = located(Finding(gate="INT-02", severity="broken", message=""), timed.mismatch)
    before = sum(len(earlier.samples) for earlier in ours[:number]) + call
    message = f"timed call {before + 1} is wrong, though the same input is answered rightly when it is not timed"
    return replace(finding, message=message, input=lab.describe(probe, None), tolerance_free=True)


def _right(comparison: Comparison) -> bool:
    model = comparison.explained_by
    return comparison.mismatch is None or (model is not None and not is_imprecise(model))


def _distances(expected: Outputs, got: Outputs, calls: int) -> torch.Tensor:
    """For each call, the largest error of an output, in units of the last place of that output's typical element."""
    worst = torch.zeros(calls, dtype=torch.float64)
    for name, whole in expected.items():
        if name not in got or got[name].shape != (calls, whole.shape[1]):
            raise NotTimed("it returns other outputs when it is timed")
        theirs, ours = whole[:calls].to(torch.complex128), got[name].to(torch.complex128)
        same = (theirs == ours) | (theirs.isnan() & ours.isnan())
        error = torch.where(same, 0, (theirs - ours).abs().nan_to_num(torch.inf, torch.inf)).norm(dim=1)
        unit = torch.finfo(whole.dtype).eps if whole.is_floating_point() or whole.is_complex() else 2**-53
        size = theirs.abs().nan_to_num(0, 0).norm(dim=1).clamp(min=1e-100)
        worst = torch.maximum(worst, error / (unit * size))
    return worst


def _with_spots(outputs: Outputs, timed: Round, call: int) -> Outputs:
    def patched(name: str, tensor: torch.Tensor) -> torch.Tensor:
        at = spots.spots(tensor.shape, timed.spots)
        if name not in timed.seen or timed.seen[name].shape[1] != len(at):
            raise NotTimed("it returns other outputs when it is timed")
        return spots.written(tensor, at, timed.seen[name][call].to(tensor.dtype))

    return {name: patched(name, tensor) for name, tensor in outputs.items()}
