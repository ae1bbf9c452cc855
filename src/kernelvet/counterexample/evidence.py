"""Which single run shows a finding, if one does."""

from __future__ import annotations

from kernelvet.counterexample.symptom import ALWAYS_WRONG, Symptom, symptoms, without_numbers
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial
from kernelvet.report import phrases
from kernelvet.report.model import Finding

_REPLAYABLE = ("", "start fence", "end fence")


def evidence(lab: Lab, finding: Finding) -> tuple[Trial, Symptom] | None:
    known = lab.evidence.get(finding)
    for trial in [known] if known else [trial for trial in lab.trials.values() if trial.input == finding.input]:
        for symptom in symptoms(trial) if trial.probe.watch in _REPLAYABLE else ():
            if (known or symptom.kind not in ALWAYS_WRONG) and _tells_of(finding, trial, symptom):
                return trial, symptom
    return None


def _tells_of(finding: Finding, trial: Trial, symptom: Symptom) -> bool:
    """A trial may show more than one fault, and a finding may be about none of them."""
    if symptom.kind == "changes":
        return finding.gate == "MEM-01" and symptom.output == finding.where
    if symptom.kind == "varies":
        return finding.gate == "ORD-02" and phrases.CALLS_DIFFER in finding.message
    if symptom.kind == "strays":
        return symptom.detail == without_numbers(finding.message)
    if symptom.kind in ("raises", "crashes"):
        return trial.reason in finding.message or (finding.gate == "MEM-02" and not trial.execution.strays)
    mismatch = trial.comparison.wrong_dtype if symptom.kind == "dtype" else trial.comparison.mismatch
    return mismatch is not None and mismatch.got == finding.got
