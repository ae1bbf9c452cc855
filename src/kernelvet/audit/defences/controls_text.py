"""The controls' result, as Markdown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from kernelvet.audit.markup import Table, escape, plain

FEWEST = 7  # positive controls that must have passed
_MOST_LISTED = 50


def markdown(result: Mapping[str, Any]) -> str:
    counts = Counter(control["status"] for control in result["positive"])
    judged = counts.total() - counts["skipped"]
    head = f"{counts['pass']} of {judged} trusted kernels pass, on {result['device']} with seed {result['seed']}."
    head += f" {counts['skipped']} more were skipped." * bool(counts["skipped"])
    head += f" The defence needs at least {FEWEST}." * (counts["pass"] < FEWEST)
    if result["liger_version"]:
        head += f" Liger-Kernel is at {escape(result['liger_version'])}."
    rows = [(control["id"], control["status"], _why(control)) for control in result["positive"]]
    parts = ["## Controls", "### Positive", head, Table(("Control", "Result", "Why"), rows).markdown()]
    return "\n\n".join([*parts, "### Negative", *_negative(result["negative"])]) + "\n"


def _why(control: Mapping[str, Any]) -> str:
    failures = (f"{failure['gate']}: {failure['message']} ({failure['input']})" for failure in control["failures"])
    return control["reason"] or "; ".join(failures)


def _negative(negative: Mapping[str, Any]) -> list[str]:
    failed, others = negative["failed"], negative["others"]
    errors = [f"Rejected rows that could not be judged: {negative['errors']}."] * bool(negative["errors"])
    if not failed["total"]:
        return ["Skipped: the audit has no verdict on a kernel that its own harness rejected.", *errors]
    share = f"{failed['count']} of {failed['total']}: {plain(failed)}, with its 95% interval"
    parts = [f"Of the kernels that their own harness rejected, we fail {share}.", *errors]
    if others:
        keys = ("id", "verdict", "reason", "standard", "standard_reason")
        rows = [[other[key] or "" for key in keys] for other in others[:_MOST_LISTED]]
        parts.append(Table(("Not failed", "Verdict", "Why", "Our standard test", "Why"), rows).markdown())
    return parts + [f"The JSON lists {len(others) - _MOST_LISTED} more."] * (len(others) > _MOST_LISTED)
