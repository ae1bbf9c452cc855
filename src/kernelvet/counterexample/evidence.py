"""Which single run shows a finding, if one does."""

from __future__ import annotations

import re

from kernelvet.counterexample.symptom import ALWAYS_WRONG, Symptom, symptoms
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial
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
        return finding.gate == "MEM-01" and bool(
            re.search(rf"(?<!\w){re.escape(symptom.output)}(?!\w)", _text(finding))
        )
    if symptom.kind == "strays":
        return finding.gate == "MEM-02" and symptom.detail.split()[0] in _text(finding)
    if symptom.kind in ("raises", "crashes"):
        return trial.reason in _text(finding)
    mismatch = trial.comparison.wrong_dtype if symptom.kind == "dtype" else trial.comparison.mismatch
    return mismatch is not None and mismatch.got == finding.got


def _text(finding: Finding) -> str:
    return f"{finding.message} {finding.where or ''} {finding.cause or ''}"
