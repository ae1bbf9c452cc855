"""The report's figures. `Tally.summary` is the stored form of report.json, and `FORMAT` is its version."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, get_args

from kernelvet.audit.outcomes import APART, Outcome, Standing, outcome, standing
from kernelvet.audit.row import PAPER_GATES, Row
from kernelvet.audit.statistics import Rate, rate

FORMAT = 1

Summary = dict[str, Any]
Scope = Callable[[frozenset[str]], bool]  # whether any of these failed gates counts

_SCOPES: dict[str, Scope] = {
    "all_gates": bool,
    "without_mem05": lambda failed: len(failed) > (APART in failed),
    "paper_gates": lambda failed: not failed.isdisjoint(PAPER_GATES),
}
_RIVALS = ("standard/1e-2", "standard/1e-4", "paper")
_CELLS = {
    (False, False): "both_pass",
    (True, False): "only_we_fail",
    (False, True): "only_they_fail",
    (True, True): "both_fail",
}
_MOST_SOURCES = 12
_MOST_REASONS = 8
_LONGEST_REASON = 200


class Tally:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(get_args(Standing), 0)
        self._rated: list[Outcome] = []
        self._gates: dict[str, None] = {}
        self._hardware: set[str] = set()
        self._reasons: Counter[tuple[str, str]] = Counter()

    def add(self, row: Row) -> None:
        kind = standing(row)
        self.counts[kind] += 1
        if kind == "rated":
            self._rated.append(outcome(row))
        elif kind in ("errors", "inconclusive"):
            self._reasons[kind, str(row.get("error") or row.get("reason"))[:_LONGEST_REASON]] += 1
        if kind != "errors":
            self._gates |= dict.fromkeys(row["gates"])
            self._hardware.add(str(row["hardware"]))

    def summary(self) -> Summary:
        rated = self._rated
        sources = {one.source for one in rated}
        few_sources = None not in sources and 1 < len(sources) <= _MOST_SOURCES
        return {
            "format": FORMAT,
            "counts": {"rows": sum(self.counts.values()), **self.counts},
            "hardware": sorted(self._hardware),
            "rates": {name: _headline(rated, scope) for name, scope in _SCOPES.items()},
            "only_mem05": rate((one.problem, one.violation == {APART}) for one in rated),
            "paper_profile": _paper_profile(rated),
            "against": {rival: tables for rival in _RIVALS if (tables := _against(rated, rival))},
            "by_gate": {gate: _gate(rated, gate) for gate in self._gates},
            "by_operation": _by(rated, "operation"),
            "by_language": _by(rated, "language"),
            "by_source": _by(rated, "source") if few_sources else {},
            "reasons": [
                {"standing": kind, "reason": reason, "count": count}
                for (kind, reason), count in self._reasons.most_common(_MOST_REASONS)
            ],
        }


def _headline(rated: list[Outcome], counts: Scope) -> dict[str, Rate]:
    return {
        "violation": rate((one.problem, counts(one.violation)) for one in rated),
        "tolerance_free": rate((one.problem, counts(one.tolerance_free)) for one in rated),
        "broken": rate((one.problem, counts(one.broken)) for one in rated),
        "fragile": rate((one.problem, counts(one.violation) and not counts(one.broken)) for one in rated),
    }


def _by(rated: list[Outcome], field: str) -> dict[str, dict[str, dict[str, Rate]]]:
    groups, key = defaultdict(list), operator.attrgetter(field)
    for one in rated:
        groups[key(one)].append(one)
    return {
        name: {scope: _headline(groups[name], counts) for scope, counts in _SCOPES.items()}
        for name in sorted(groups, key=lambda name: (-len(groups[name]), name))
    }


def _gate(rated: list[Outcome], gate: str) -> dict[str, Rate]:
    """Over the kernels that it judged: a skipped gate is not a pass."""
    tried = [one for one in rated if gate in one.tried]
    return {
        "violation": rate((one.problem, gate in one.violation) for one in tried),
        "tolerance_free": rate((one.problem, gate in one.tolerance_free) for one in tried),
    }


def _judged(rated: list[Outcome], name: str) -> Iterable[tuple[Outcome, bool]]:
    """The kernels that another judgement did not skip, and whether each failed it."""
    failed, passed = (name, True), (name, False)
    return ((one, failed in one.others) for one in rated if failed in one.others or passed in one.others)


def _paper_profile(rated: list[Outcome]) -> dict[str, Any] | None:
    def share(name: str) -> Rate:
        return rate((one.problem, failed) for one, failed in _judged(rated, name))

    names = {name for others in {one.others for one in rated} for name, _ in others}
    if "paper" not in names:
        return None
    parts = {name.removeprefix("paper/"): share(name) for name in sorted(names) if name.startswith("paper/")}
    return {"violation": share("paper"), "tolerance_free": share("paper tolerance-free"), "parts": parts}


def _against(rated: list[Outcome], rival: str) -> dict[str, dict[str, int]]:
    judged, tables = list(_judged(rated, rival)), {}
    for name, counts in _SCOPES.items() if judged else ():
        cells = Counter((counts(one.violation), failed) for one, failed in judged)
        tables[name] = {cell: cells[key] for key, cell in _CELLS.items()} | {"skipped": len(rated) - len(judged)}
    return tables
