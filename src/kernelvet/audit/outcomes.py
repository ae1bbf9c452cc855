"""What a row comes to: whether it counts in the rates, and what it failed."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from kernelvet.audit.row import Row
from kernelvet.errors import UsageError, one_line

APART = "MEM-05"  # So many kernels fail it that it would hide every other fault.

Standing = Literal["rated", "inconclusive", "degenerate", "rejected", "errors"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """One rated kernel, small enough to keep for every row. The sets hold gates' ids."""

    problem: str
    source: str | None
    language: str
    operation: str
    tried: frozenset[str]
    violation: frozenset[str]
    tolerance_free: frozenset[str]
    broken: frozenset[str]
    others: frozenset[tuple[str, bool]]  # another judgement, or a part of one, and whether the kernel failed it


def standing(row: Row) -> Standing:
    if "error" in row:
        return "errors"
    if row["accepted"] is False:
        return "rejected"
    if row["verdict"] == "inconclusive":
        return "degenerate" if row.get("degenerate") else "inconclusive"
    return "rated"


def findings(row: Row) -> list[dict[str, Any]]:
    return [finding for gate in row["gates"].values() for finding in gate["findings"]]


def failures(row: Row) -> list[dict[str, Any]]:
    return [finding for finding in findings(row) if finding["severity"] != "note"]


def outcome(row: Row) -> Outcome:
    failed = failures(row)
    source, slash, _ = row["id"].partition("/")
    return Outcome(
        problem=sys.intern(row["problem"]),
        source=sys.intern(source) if slash and source else None,
        language=sys.intern(row["language"]),
        operation=sys.intern(row["operation"]),
        tried=_shared(frozenset(name for name, gate in row["gates"].items() if gate["status"] != "skipped")),
        violation=_shared(frozenset(finding["gate"] for finding in failed)),
        tolerance_free=_shared(frozenset(finding["gate"] for finding in failed if finding["tolerance_free"])),
        broken=_shared(frozenset(finding["gate"] for finding in failed if finding["severity"] == "broken")),
        others=_shared(frozenset(_others(row["judgements"]))),
    )


def _others(judgements: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    for name, judgement in judgements.items():
        if judgement["status"] != "skipped":
            yield name, judgement["status"] == "fail"
            yield f"{name} tolerance-free", judgement["status"] == "fail" and bool(judgement["tolerance_free"])
        for part, result in judgement["parts"].items():
            if result["status"] != "skipped":
                yield f"{name}/{part}", result["status"] == "fail"


@functools.lru_cache(maxsize=2**14)
def _shared(members: frozenset[Any]) -> frozenset[Any]:
    """One copy of a set that many kernels have."""
    return members


@contextlib.contextmanager
def reading(row: Row) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"the row {row['id'][:200]!r} is not as an audit writes it ({one_line(error)})") from None
