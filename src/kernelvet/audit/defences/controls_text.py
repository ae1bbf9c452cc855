"""The controls' result, as Markdown."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

FEWEST = 7  # positive controls that must have passed
_MOST_LISTED = 50
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)")


def markdown(result: Mapping[str, Any]) -> str:
    counts = Counter(control["status"] for control in result["positive"])
    judged = counts.total() - counts["skipped"]
    head = f"{counts['pass']} of {judged} trusted kernels pass, on {result['device']} with seed {result['seed']}."
    head += f" {counts['skipped']} more were skipped." * bool(counts["skipped"])
    head += f" The defence needs at least {FEWEST}." * (counts["pass"] < FEWEST)
    if result["liger_version"]:
        head += f" Liger-Kernel is at {plain(result['liger_version'])}."
    rows = [(control["id"], control["status"], _why(control)) for control in result["positive"]]
    parts = ["## Controls", "### Positive", head, table(("Control", "Result", "Why"), rows)]
    return "\n\n".join([*parts, "### Negative", *_negative(result["negative"])]) + "\n"


def _why(control: Mapping[str, Any]) -> str:
    failures = (f"{failure['gate']}: {failure['message']} ({failure['input']})" for failure in control["failures"])
    return control["reason"] or "; ".join(failures)


def _negative(negative: Mapping[str, Any]) -> list[str]:
    failed, others = negative["failed"], negative["others"]
    errors = [f"Rejected rows that could not be judged: {negative['errors']}."] * bool(negative["errors"])
    if not failed["total"]:
        return ["Skipped: the audit has no verdict on a kernel that its own harness rejected.", *errors]
    parts = [f"Of the kernels that their own harness rejected, we fail {share(failed)}.", *errors]
    if others:
        keys = ("id", "verdict", "reason", "standard", "standard_reason")
        rows = [[other[key] for key in keys] for other in others[:_MOST_LISTED]]
        parts.append(table(("Not failed", "Verdict", "Why", "Our standard test", "Why"), rows))
    return parts + [f"The JSON lists {len(others) - _MOST_LISTED} more."] * (len(others) > _MOST_LISTED)


def share(rate: Mapping[str, Any]) -> str:
    return f"{rate['count']} of {rate['total']}, or {percent(rate)}"


def percent(rate: Mapping[str, Any]) -> str:
    return f"{rate['rate']:.1%} (95% interval {rate['low']:.1%} to {rate['high']:.1%})"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plain(value: Any) -> str:
    """One line that is only text, to Markdown and to a terminal."""
    text = "".join(character if character.isprintable() else " " for character in str("" if value is None else value))
    return _MARKUP.sub(r"\\\g<0>", text)
