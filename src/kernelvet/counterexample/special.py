"""Faults that show only when the model is called in a special way: past 2^31 elements, or on a busy stream."""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelvet.counterexample.capture import capture, expecting, patience
from kernelvet.counterexample.record import Fault, Repeat, Run
from kernelvet.counterexample.symptom import ALWAYS_WRONG, Symptom, symptoms
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import PAST_INT32, STREAMED
from kernelvet.report.model import Finding
from kernelvet.runner import endings

_NANS = "the count of outputs that hold NaN"  # as `show_large` names it


def special_trial(lab: Lab, finding: Finding) -> tuple[Trial, Symptom] | None:
    if (trial := lab.evidence.get(finding)) is None:
        return None
    large = finding.gate == "MEM-05" and trial.probe.watch in PAST_INT32
    streamed = finding.gate == "ORD-04" and trial.probe.watch in STREAMED and lab.options.device == "cuda"
    if not large and not (streamed and trial.status == "judged" and not trial.execution.late):
        return None
    wrong = (symptom for symptom in symptoms(trial) if symptom.kind in ALWAYS_WRONG)
    return trial, next(wrong, Symptom("non-finite"))


def capture_special(lab: Lab, trial: Trial, symptom: Symptom) -> tuple[Run, Fault]:
    """A wrapped index faults or finds other values, as the memory happens to lie, so the script looks for both."""
    probe = trial.probe
    run, fault = capture(lab, replace(trial, probe=replace(probe, watch="")), symptom)
    if probe.watch in STREAMED:
        return replace(run, busy_stream=True), replace(fault, guarded=False)
    plan = lab.plan(probe)
    prepared = lab.reference.prepare(probe, plan.changed, frozenset(plan.names))
    message = fault.message if symptom.kind in ("raises", "crashes") else endings.DRIVER_ERROR
    fault = replace(fault, message=message, seconds=patience(lab, hangs=False), scripted=True)
    if probe.watch == "huge, summed":
        none = torch.zeros((), dtype=torch.float64)
        fault = replace(fault, output=_NANS, expected=none.long(), allowed=none, slots={})
    elif fault.expected is None:
        outputs = prepared.expectation.trace.native
        fault = expecting(lab, trial, fault, prepared, max(outputs, key=lambda name: outputs[name].numel()))
    fault = replace(fault, guarded=False)
    if probe.watch == "far":
        return replace(run, far=True), fault
    request = lab.request(probe, prepared.inputs, plan, prepared.rows)
    (args, kwargs), (total, rows) = request["init"], request["rows"]
    repeat = Repeat(total=total, batched=list(request["batched"]), rows=rows)
    return replace(run, args=args, kwargs=kwargs, repeat=repeat), replace(fault, rows=None)
