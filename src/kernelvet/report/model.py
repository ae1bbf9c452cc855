"""The result of a check. `Report.to_dict` is the stored format, and `SCHEMA` is its version."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

SCHEMA = 1

Verdict = Literal["pass", "fragile", "broken", "inconclusive"]
Severity = Literal["note", "fragile", "broken"]
Status = Literal["pass", "note", "fail", "skipped"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that a gate saw."""

    gate: str
    severity: Severity
    message: str
    tolerance_free: bool = False  # no threshold could excuse it
    input: str | None = None
    where: str | None = None
    got: str | None = None
    expected: str | None = None
    ratio: float | None = None  # of the error to the noise
    cause: str | None = None
    replay: str | None = None
    smallest: str | None = None  # the simplest input found that shows the same fault
    saved: str | None = None  # the folder that holds it


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -get_args(Severity).index(finding.severity))


def verdict_for(severities: Iterable[Severity], doubt: str | None = None) -> Verdict:
    found = set(severities)
    return "broken" if "broken" in found else "fragile" if "fragile" in found else "inconclusive" if doubt else "pass"


@dataclass(frozen=True, kw_only=True)
class GateResult:
    status: Status
    version: int
    title: str = ""  # completes "The kernel must ..."
    reason: str | None = None  # why it was skipped
    findings: list[Finding] = field(default_factory=list)
    probes: int = 0  # that could have caught a wrong kernel
    not_tried: list[str] = field(default_factory=list)
    measured: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Duration:
    """Of one call, in milliseconds. The calls are made in rounds, and the spread is that of the rounds' medians."""

    median: float
    std: float
    min: float
    max: float
    calls: int


@dataclass(frozen=True, kw_only=True)
class Speedup:
    baseline: Duration
    ratio: float  # the baseline's time over the candidate's
    low: float  # of a 95% interval
    high: float


@dataclass(frozen=True, kw_only=True)
class Timing:
    reason: str | None = None  # why the candidate was not timed; the rest is then empty
    candidate: Duration | None = None
    eager: Speedup | None = None
    compiled: Speedup | None = None  # over torch.compile
    hardware: str | None = None
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Report:
    verdict: Verdict
    reason: str | None = None  # why it is inconclusive
    reference: str
    candidate: str
    device: str
    seed: int
    seconds: float
    coverage: float | None  # the share of probes that the candidate's own kernels served
    remarks: list[str] = field(default_factory=list)
    waivers: list[str] = field(default_factory=list)  # every way in which the contract asks for less
    protections: list[str] = field(default_factory=list)  # that confined the candidate
    versions: dict[str, str] = field(default_factory=dict)
    gates: dict[str, GateResult]
    timing: Timing | None = None  # if it was asked for
    doubt: str | None = None  # what could not be judged of a fragile kernel, which may therefore be broken

    @property
    def findings(self) -> list[Finding]:
        """Every gate's findings, the gravest first."""
        return gravest_first(finding for gate in self.gates.values() for finding in gate.findings)

    @property
    def built(self) -> bool:
        """Whether the candidate loaded and was called."""
        return self.coverage is not None

    @property
    def own_share(self) -> float | None:
        """Of the reference's arithmetic, the share that the candidate does not leave to PyTorch, if measured."""
        gate = self.gates.get("INT-01")
        left = gate.measured.get("pytorch_share") if gate else None
        return None if left is None else round(1.0 - left, 3)

    def feedback(self) -> str:
        """A short text for a model's next attempt. It names no seed, file or command."""
        from kernelvet.report.feedback import feedback

        return feedback(self)

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def __str__(self) -> str:
        from kernelvet.report.terminal import as_text

        return as_text(self)


def from_dict(stored: dict[str, Any]) -> Report:
    """The inverse of `Report.to_dict`. Other keys, such as an audit's row adds, are left out."""
    gates = {
        name: _made(GateResult, gate, findings=[_made(Finding, finding) for finding in gate["findings"]])
        for name, gate in stored["gates"].items()
    }
    if timing := stored.get("timing"):
        parts = {
            name: _made(Speedup, part, baseline=_made(Duration, part["baseline"]))
            for name in ("eager", "compiled")
            if (part := timing[name])
        }
        timing = _made(Timing, timing, candidate=timing["candidate"] and _made(Duration, timing["candidate"]), **parts)
    return _made(Report, stored, gates=gates, timing=timing)


def _made(kind: Any, stored: dict[str, Any], **parts: Any) -> Any:
    return kind(**{name: stored[name] for name in kind.__dataclass_fields__ if name in stored} | parts)
