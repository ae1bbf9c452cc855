"""Figures as text, and text that stays text in Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kernelvet.audit.statistics import Rate
from kernelvet.text import printable

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_FIGURE = re.compile(r"(?:[\d.,%() ]|to|n/a)*")

Cell = str | int | Rate


def escape(text: str) -> str:
    """For the inside of a line or of a table's cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def percent(share: float | None) -> str:
    """Only none is 0.0%, and only all is 100.0%."""
    if share is None:
        return "n/a"
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def interval(rate: Rate) -> str:
    return f"{percent(rate['low'])[:-1]} to {percent(rate['high'])[:-1]}" if rate["total"] else ""


def plain(cell: Cell) -> str:
    if isinstance(cell, dict):
        return f"{percent(cell['rate'])} ({interval(cell)})" if cell["total"] else percent(None)
    return f"{cell:,}" if isinstance(cell, int) else printable(cell)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def markdown(self) -> str:
        figures = [all(_FIGURE.fullmatch(plain(row[index])) for row in self.rows) for index in range(len(self.head))]
        lines = [self.head, ["--:" if index and right else "---" for index, right in enumerate(figures)], *self.rows]
        return "\n".join(f"| {' | '.join(escape(plain(cell)) for cell in line)} |" for line in lines)
