"""Drawing a stratified sample of verdicts. It depends on the seed and the rows, and not on their order."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kernelvet.audit.item import digest
from kernelvet.audit.outcomes import failures, reading, standing
from kernelvet.audit.row import Row
from kernelvet.errors import UsageError

PASS = "pass"  # the stratum beside the gates'
MOST = 1000

_PER_PASS = 5  # verdicts for each sampled pass
_PER_LANGUAGE = 20  # verdicts for each one that a rare language is sure of
_GATES = re.compile(r" --gates ([A-Z0-9,-]+)$")

Entry = dict[str, Any]


class _Unit(NamedTuple):
    lot: str
    id: str
    problem: str
    language: str


def verdicts(row: Row) -> dict[str, dict[str, Any] | None]:
    """The row's strata: each failed gate with its gravest finding, or PASS."""
    with reading(row):
        if standing(row) != "rated":
            return {}
        found: dict[str, dict[str, Any] | None] = {}
        for finding in sorted(failures(row), key=lambda finding: finding["severity"] != "broken"):
            found.setdefault(finding["gate"], finding)
        return found or {PASS: None}


def draw(rows: Callable[[], Iterable[Row]], size: int, seed: int) -> dict[str, Any]:
    """`rows` is read twice. A kernel is drawn at most once."""
    strata: dict[str, list[_Unit]] = defaultdict(list)
    for row in rows():
        for name in verdicts(row):
            with reading(row):
                lot = digest(f"{seed} {name} {row['id']}")[:16]
                strata[name].append(_Unit(lot, row["id"], row["problem"], row["language"]))
    if not strata:
        raise UsageError("the audit holds no pass and no failure of a kernel that was not rejected, so nothing to draw")
    population = {name: len(units) for name, units in sorted(strata.items())}
    chosen = _choose(strata, population, size)
    entries = [_entry(row, chosen[row["id"]]) for row in rows() if chosen.get(row["id"]) in verdicts(row)]
    entries.sort(key=lambda entry: (entry["gate"], entry["id"]))
    entries = [{"n": number, **entry} for number, entry in enumerate(entries, 1)]
    return {"seed": seed, "size": size, "population": population, "entries": entries}


def _choose(strata: dict[str, list[_Unit]], population: Mapping[str, int], size: int) -> dict[str, str]:
    """The stratum of each chosen kernel."""
    chosen: dict[str, str] = {}
    taken, problems, languages = Counter[str](), Counter[str](), Counter[str]()

    def turn(name: str) -> tuple[float, ...]:
        """One from each, the rarest first; a fifth are passes; the gates share the rest by the root of their counts."""
        if not taken[name]:
            return 0, name != PASS, population[name]
        if name == PASS:
            return (1 if taken[name] < size // _PER_PASS else 3,)
        return 2, (taken[name] + 0.5) / population[name] ** 0.5

    def spread(unit: _Unit) -> tuple[int, bool, str]:
        return problems[unit.problem], languages[unit.language] >= size // _PER_LANGUAGE, unit.lot

    names = list(population)
    while names and len(chosen) < size:
        name = min(names, key=turn)
        if (unit := min((u for u in strata[name] if u.id not in chosen), key=spread, default=None)) is None:
            names.remove(name)
            continue
        chosen[unit.id] = name
        taken[name] += 1
        problems[unit.problem] += 1
        languages[unit.language] += 1
    return chosen


def _entry(row: Row, gate: str) -> Entry:
    finding = verdicts(row)[gate]
    needed = _GATES.search(finding.get("replay") or "") if finding else None
    with reading(row):
        return {key: row[key] for key in ("id", "problem", "language", "sha256", "verdict")} | {
            "entry": row.get("entry", "ModelNew"),
            "gate": gate,
            "gates": needed[1] if needed else gate,  # that must run for the finding to show
            "finding": finding,
        }
