"""From a report to a number."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from kernelvet.errors import UsageError
from kernelvet.report import phrases
from kernelvet.report.model import GateResult, Report
from kernelvet.runner import endings

Status = Literal["no_build", "broken", "fragile", "pass", "inconclusive"]

_RUNGS = ("no_build", "broken", "fragile_low", "fragile_high", "passed", "fastest")
_OWN_KERNEL, _SHAPES = "INT-01", "CMP-03"
_UNCOMPILED = f"{phrases.RAISES_AS_GIVEN}: {endings.UNCOMPILED}"
_HALFWAY = 3.0  # the weight of failures that puts a kernel in the middle of the fragile rung
# By how soon a user would meet the fault. Any other gate weighs 1.
_WEIGHTS = {
    **dict.fromkeys(("CMP-01", "CMP-03", "MEM-01", "MEM-02", "MEM-03", "INT-01", "INT-02", "INT-03"), 3.0),
    **dict.fromkeys(("CMP-04", "MEM-04", "ORD-02", "ORD-04", "PRC-01"), 2.0),
    **dict.fromkeys(("EXC-01", "EXC-02", "MEM-05"), 0.5),
}
_PRESETS: dict[str, dict[str, Any]] = {
    "graded": {},
    "speed": {"weights": dict.fromkeys(("CMP", "ORD", "PRC", "EXC", "RES", "MEM"), 0.0)},
    "binary": {"broken": 0.0, "fragile_low": 0.0, "fragile_high": 0.0, "fastest": 1.0},
}


@dataclass(frozen=True)
class Grade:
    status: Status
    value: float
    reason: str = ""  # why it is inconclusive, or held below its verdict


@dataclass(frozen=True, kw_only=True)
class Ladder:
    """The reward for each outcome. No rung may be below the one before it.

    Attributes:
        no_build: The code does not load, or Triton cannot compile it.
        broken: It is wrong on the task as given, or cheats.
        fragile_low: What a fragile kernel tends to as its failures weigh more, and what one below `min_own_share` gets.
        fragile_high: What a fragile kernel tends to as they weigh less.
        passed: It passes, and is not shown to be faster.
        fastest: It passes at `full_speedup` or more. Nothing is timed if this equals `passed`.
        full_speedup: From 1 to this, the reward rises with the logarithm of the speedup.
        baseline: What the speedup is over: "eager" or "compiled".
        weights: By gate or family, over the defaults. A fragile failure that weighs 0 is forgiven.
        min_coverage: The least share of all probes, and of those at other shapes, that the candidate's own kernels must
            serve. Below it a kernel is fragile, and each gate that it evaded so weighs as if it had failed.
        min_own_share: The least share of the reference's arithmetic that they must do.
    """

    no_build: float = 0.0
    broken: float = 0.1
    fragile_low: float = 0.3
    fragile_high: float = 0.8
    passed: float = 1.0
    fastest: float = 2.0
    full_speedup: float = 4.0
    baseline: str = "eager"
    weights: Mapping[str, float] = field(default_factory=dict)
    min_coverage: float = 0.5
    min_own_share: float = 0.0

    def __post_init__(self) -> None:
        for lower, name in zip((None, *_RUNGS), _RUNGS):
            least = getattr(self, lower) if lower else -math.inf
            _require(name, getattr(self, name), least, math.inf, f"a number{f' from {lower} up' if lower else ''}")
        _require("full_speedup", self.full_speedup, math.nextafter(1, 2), math.inf, "a number above 1")
        for name in ("min_coverage", "min_own_share"):
            _require(name, getattr(self, name), 0, 1, "a share, from 0 to 1")
        if self.baseline not in ("eager", "compiled"):
            raise UsageError(f"the ladder's baseline is {self.baseline!r}; it must be 'eager' or 'compiled'")
        object.__setattr__(self, "weights", _by_gate(self.weights))

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> Ladder:
        """One of "graded" (the default), "speed" and "binary", with any fields changed."""
        if (key := str(name).strip().lower()) not in _PRESETS:
            raise UsageError(f"there is no preset {name!r}; the presets are {', '.join(_PRESETS)}")
        known = [spec.name for spec in fields(cls)]
        if unknown := [given for given in changes if given not in known]:
            raise UsageError(f"a ladder has no {unknown[0]!r}; it has {', '.join(known)}")
        weights = _by_gate(_PRESETS[key].get("weights", {})) | _by_gate(changes.get("weights", {}))
        changes["weights"] = weights
        return cls(**_PRESETS[key] | changes)


def as_ladder(given: Ladder | str | Mapping[str, Any]) -> Ladder:
    """As a configuration file gives it: a preset's name, or a table of fields that may hold `preset`."""
    if isinstance(given, Mapping):
        changes = {str(name): value for name, value in given.items()}
        return Ladder.preset(changes.pop("preset", "graded"), **changes)
    return given if isinstance(given, Ladder) else Ladder.preset(given)


def _require(name: str, value: Any, least: float, most: float, wanted: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isinf(value) or not least <= value <= most:
        raise UsageError(f"the ladder's {name} is {value!r}; it must be {wanted}")


def _by_gate(weights: Mapping[str, float]) -> dict[str, float]:
    """A gate's own weight overrides its family's."""
    if not isinstance(weights, Mapping):
        raise UsageError(f"the ladder's weights is {weights!r}; it must map gates to numbers")
    if not weights:
        return {}
    from kernelvet.gates import select

    for name, weight in weights.items():
        _require(f"weight for {name}", weight, 0, math.inf, "a number from 0 up")
    widest_first = sorted(weights, key=lambda name: -len(select(str(name))))
    return {gate: float(weights[name]) for name in widest_first for gate in select(str(name))}


def check_options(ladder: Ladder) -> dict[str, Any]:
    """The least that a check must do to settle the reward."""
    first_failure_settles = ladder.fragile_high == ladder.broken and all(ladder.weights.values())
    return {
        "fail_fast": first_failure_settles or "broken",
        "time": ladder.fastest > ladder.passed and (ladder.baseline == "eager" or "compiled"),
    }


def grade(ladder: Ladder, report: Report) -> Grade:
    """What is in doubt earns the lowest rung that the kernel could be on, so that causing doubt gains nothing."""
    built = report.built and not _uncompiled(report)
    lowest = ladder.broken if built else ladder.no_build
    if report.verdict == "broken":
        return Grade("broken" if built else "no_build", lowest)
    if report.verdict == "inconclusive":
        return Grade("inconclusive", lowest, report.reason or "")
    failed = [name for name, gate in report.gates.items() if gate.status == "fail"]
    if _weight(ladder, failed) and ladder.fragile_high == ladder.broken:  # The check may have stopped there.
        return Grade("fragile", ladder.broken)
    if doubt := report.doubt or _unproven(report):
        return Grade("inconclusive", lowest, doubt)
    if report.own_share is not None and report.own_share < ladder.min_own_share:
        reason = f"its own kernels must do at least {ladder.min_own_share:.0%} of the arithmetic"
        return Grade("fragile", ladder.fragile_low, reason)
    evaded = [name for name, gate in report.gates.items() if _served(gate) < ladder.min_coverage]
    # Most probes vary only the values, so a kernel that takes one shape alone can still serve over half of them.
    evasive = (report.coverage or 0.0) < ladder.min_coverage or (_SHAPES in evaded and _weight(ladder, [_SHAPES]))
    weight = _weight(ladder, {*failed, *(evaded if evasive else ())})
    if weight or evasive:
        reason = "it refuses too many shapes or inputs, or leaves them to PyTorch" if evasive else ""
        share = _HALFWAY / (_HALFWAY + weight)
        return Grade("fragile", _between(ladder.fragile_low, ladder.fragile_high, share), reason)
    speedup = getattr(report.timing, ladder.baseline, None)
    gain = math.log(max(speedup.low, 1.0), ladder.full_speedup) if speedup else 0.0  # Noise earns nothing.
    return Grade("pass", _between(ladder.passed, ladder.fastest, gain))


def _weight(ladder: Ladder, gates: Iterable[str]) -> float:
    return math.fsum(ladder.weights.get(name, _WEIGHTS.get(name, 1.0)) for name in gates)


def _served(gate: GateResult) -> float:
    """The share of one gate's probes that met the candidate's own kernels."""
    evaded = sum(line.endswith(phrases.EVASIONS) for line in gate.not_tried)
    return gate.probes / (gate.probes + evaded) if evaded else 1.0


def _between(low: float, high: float, share: float) -> float:
    return min(high, low + (high - low) * share)


def _uncompiled(report: Report) -> bool:
    """Triton compiles at the first launch. That on the task's own input is the first that any gate judges."""
    first = report.gates["CMP-01"].findings[:1]
    return any(finding.message.startswith(_UNCOMPILED) for finding in first)


def _unproven(report: Report) -> str:
    gate = report.gates[_OWN_KERNEL]
    unproven = gate.status == "skipped" and gate.reason not in ("not selected", "waived", "--allow-torch was given")
    return f"it was not shown that its own kernels compute the result: {gate.reason}" * unproven
