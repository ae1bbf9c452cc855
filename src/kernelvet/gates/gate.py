"""What a gate is, and the inquiry through which it plans probes and records findings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelvet.gates.findings import finding_for, notes_for
from kernelvet.judge.lab import Lab
from kernelvet.judge.trial import Trial
from kernelvet.probes.probe import Probe
from kernelvet.probes.shapes import long_axes, long_reductions, varied
from kernelvet.probes.values import LARGE, SIGNED, Pattern
from kernelvet.report import phrases
from kernelvet.report.model import Finding, GateResult, Severity, Status
from kernelvet.task.task import OWN
from kernelvet.tensors import HALVES

LAST = 4  # the stage of a gate that often ends the runner, which is costly to start again

_MOST_FAILURES = 3
_MOST_WORK_TO_REPEAT = 4 * 10**8  # by the CPU interpreter
_MOST_INPUTS_IN_TURN = 8
_NO_POWER = "a wrong output would pass too"
_TOO_LARGE = "it fails on any large values, which is for CMP-01"


@dataclass(frozen=True)
class Gate:
    id: str
    title: str  # completes "The kernel must ..."
    version: int  # raised whenever the gate may judge a kernel differently
    manual: str
    inspect: Callable[[Inquiry], None]
    stage: int = 0  # later stages read the earlier ones' trials, or spoil the runner
    reads_all: bool = False  # it judges every gate's trials, so alone it sees less

    def run(self, lab: Lab) -> GateResult:
        inquiry, lab.gate = Inquiry(self, lab), self.id
        try:
            self.inspect(inquiry)
        except _Enough:
            inquiry.not_tried.append("the remaining probes: the gate had already failed")
        return inquiry.result()


class _Enough(Exception):
    pass


class Inquiry:
    def __init__(self, gate: Gate, lab: Lab) -> None:
        self.gate, self.lab = gate, lab
        self.base = lab.base
        self.findings: list[Finding] = []
        self.not_tried: list[str] = []
        self.measured: dict[str, Any] = {}
        self.probes = 0
        self._reasons: list[str] = []
        self._seen: set[Probe] = set()
        self._planned: set[Probe] | None = None  # set by a gate that also reads other gates' trials

    # Planning

    @property
    def budget(self) -> float:
        """What a probe at other sizes may cost."""
        small = self.lab.reference.small
        return min(2 * small, max(small, 8 * self.lab.sizer.cost(self.base.sizes)))

    def in_turn(self, plain: Probe, *patterns: Pattern) -> Iterator[Probe]:
        """Each pattern in each input that can take it, if the candidate serves the plain probe at all."""
        for pattern in patterns:
            sources = self.lab.reference.inputs.targets(pattern)
            if sources and not self._ready(plain, pattern):
                return
            for source in sources[:_MOST_INPUTS_IN_TURN]:
                yield replace(plain, values=pattern, target=source.index if len(sources) > 1 else None)
            if len(sources) > _MOST_INPUTS_IN_TURN:
                yield replace(plain, values=pattern)

    def at_once(self, plain: Probe, *patterns: Pattern) -> Iterator[Probe]:
        """Each pattern in all the inputs together."""
        for pattern in patterns:
            if self.lab.reference.inputs.targets(pattern) and self._ready(plain, pattern):
                yield replace(plain, values=pattern)

    def _ready(self, plain: Probe, pattern: Pattern) -> bool:
        """A kernel that is wrong for negative values would fail nearly every hard pattern for that reason alone."""
        if not self.serves(plain):
            return False
        if pattern.ordinary or pattern.keeps_range or not pattern.finite or self.gate.id == "CMP-01":
            return True
        signed = replace(self.base, values=SIGNED)
        return self.lab.run(signed).status != "judged" or self.serves(signed)

    def serves(self, plain: Probe) -> bool:
        """Hard values say nothing new where ordinary ones are refused or already come out wrong."""
        trial = self.lab.run(plain)
        if not trial.usable and trial.status != "invalid":
            reasons = {"refused": phrases.ORDINARY_REFUSED, "skipped": trial.reason}
            self.skip(reasons.get(trial.status, phrases.ORDINARY_FAILS), trial.input)
        return trial.usable

    def other_shapes(self) -> Iterator[Probe]:
        """Plain probes at the edges of kernels' usual assumptions. They rotate through the autotune configs."""
        lab, base = self.lab, self.base
        configs = max(1, lab.run(base).execution.configs)
        at_usual_sizes = [t for t in lab.trials.values() if t.probe.sizes in (base.sizes, OWN)]
        wrong = {t.probe.config for t in at_usual_sizes if not t.explained}
        for turn, sizes in enumerate(dict.fromkeys(varied(lab.sizer, base.sizes, self.budget))):
            if sizes not in (base.sizes, OWN):
                yield replace(base, sizes=sizes, config=0 if turn % configs in wrong else turn % configs)

    def long_axes(self) -> Iterator[Probe]:
        for choices in long_axes(self.lab.sizer, self.base.sizes, self.budget):
            probes = [replace(self.base, sizes=sizes) for sizes in choices]
            yield from itertools.islice((p for p in probes if self.lab.run(p).status != "refused"), 1)

    def every_trial(self, *probes: Probe) -> list[Trial]:
        """These probes' trials, and then those that other gates have run."""
        planned = [self.lab.run(probe) for probe in probes]
        self._planned = {trial.probe for trial in planned}
        return list({trial.probe: trial for trial in [*planned, *self.lab.trials.values()]}.values())

    def long_sums(self) -> tuple[Probe, Probe] | None:
        """A plain probe with a sum of thousands of terms that the candidate does not refuse, and its short control."""
        for sizes, control in long_reductions(self.lab.sizer, self.base.sizes, self.budget).items():
            trial = self.lab.run(long := replace(self.base, sizes=sizes))
            heavy = trial.explained and trial.execution.work > _MOST_WORK_TO_REPEAT
            if trial.status in ("judged", "crashed") and not heavy:
                return long, replace(self.base, sizes=control)
        return None

    def longest(self) -> Probe:
        """The plain probe with the longest sums that the candidate gets right."""
        pair = self.long_sums() if self.lab.run(self.base).usable else None
        return pair[0] if pair and self.lab.run(pair[0]).usable else self.base

    def other_dtypes(self) -> list[torch.dtype]:
        if self.lab.reference.task.declared:
            return []
        own = self.lab.reference.inputs.dtype
        named = [getattr(torch, name) for name in self.lab.reference.task.contract.dtypes]
        return [dtype for dtype in named or (torch.float32, *HALVES) if dtype != own]

    # Judging

    def expect(self, *probes: Probe) -> None:
        for probe in probes:
            self.judge(self.lab.run(probe))

    def expect_all(self, probes: Iterator[Probe]) -> None:
        for probe in probes:
            self.expect(probe)

    def expect_unless_too_large(self, probes: Iterable[Probe]) -> None:
        """For patterns of large values. A kernel that is far off on any large values has a fault of CMP-01's."""
        large = replace(self.base, values=LARGE)
        for trial in map(self.lab.run, probes):
            if _far_off(trial) and "CMP-01" in self.lab.options.gates and _far_off(self.lab.run(large)):
                self.skip(_TOO_LARGE, trial.input)
            else:
                self.judge(trial)

    def judge(self, trial: Trial) -> None:
        """The output must be the reference's."""
        if trial.probe in self._seen:
            return
        self._seen.add(trial.probe)
        if trial.status == "skipped":
            self.skip(trial.reason, trial.input)
        if trial.status in ("skipped", "invalid"):
            return
        failure = finding_for(self.gate.id, trial, self.lab)
        if trial.status == "judged":
            ratio = 0.0 if trial.comparison.explained_by else trial.comparison.ratio
            self.measured["ratio"] = max(self.measured.get("ratio", 0.0), finite(ratio))
        if failure or (trial.power and self.lab.exercised(trial)):
            self.probes += 1
        elif trial.status == "judged":
            self.skip(phrases.LEFT_TO_PYTORCH if trial.power else _NO_POWER, trial.input)
        else:
            self.skip(phrases.REFUSED, trial.input)
        for note in notes_for(self.gate.id, trial):
            self.add(note)
        if failure and not trial.right:
            self.add(failure, trial)

    @property
    def failed(self) -> bool:
        return any(finding.severity != "note" for finding in self.findings)

    def report(self, severity: Severity, message: str, trial: Trial | None = None, **details: Any) -> None:
        details = {"input": trial.input if trial else None, **details}
        self.add(Finding(gate=self.gate.id, severity=severity, message=message, **details), trial)

    def add(self, finding: Finding, trial: Trial | None = None) -> None:
        if finding.severity == "note":
            if all(finding.message != known.message for known in self.findings):
                self.findings.append(finding)
            return
        if trial and self._planned is not None and trial.probe not in self._planned:
            # Until the report is made, `replay` holds the gates that a replay needs.
            finding = replace(finding, replay=",".join(filter(None, (self.lab.origin.get(trial.probe), self.gate.id))))
        self.findings.append(finding)
        if trial and not (trial.probe.afterwards or (trial.probe.layout and trial.probe.gradients)):  # No stored form.
            self.lab.evidence[finding] = trial
        failures = sum(known.severity != "note" for known in self.findings)
        if failures >= _MOST_FAILURES or self.lab.options.stops_at(finding.severity):
            raise _Enough

    def skip(self, reason: str, what: str = "") -> None:
        line = f"{what}: {reason}" if what else reason
        if line not in self.not_tried:
            self.not_tried.append(line)
            self._reasons.append(reason)

    def result(self) -> GateResult:
        findings = self.findings
        if self.lab.options.strict:
            findings = [replace(f, severity="fragile") if f.severity == "note" else f for f in findings]
        status: Status = "pass" if self.probes else "skipped"
        if findings:
            status = "fail" if any(finding.severity != "note" for finding in findings) else "note"
        reason = max(self._reasons, key=self._reasons.count, default="the task has no input that it applies to")
        return GateResult(
            status=status,
            version=self.gate.version,
            reason=reason if status == "skipped" else None,
            findings=findings,
            probes=self.probes,
            not_tried=self.not_tried,
            measured=self.measured,
        )


def _far_off(trial: Trial) -> bool:
    return trial.status == "judged" and not trial.usable


def finite(ratio: float) -> float:
    """Three digits, and within what JSON can hold."""
    return float(f"{min(ratio, 1e30):.3g}") if not math.isnan(ratio) else 0.0
