"""What every reader returns."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from kernelvet.audit.item import BadItem, Item

_NOTE = "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1"


@dataclass(frozen=True)
class Source:
    """Each iteration reads afresh, and gives the same ids. The second row with the id `a` becomes `a#2`."""

    read: Callable[[], Iterable[Item | BadItem]]
    count: int | None  # bad rows included; None where counting would be slow

    def __iter__(self) -> Iterator[Item | BadItem]:
        # A database without a name spills to a temporary file, where a set would grow with the rows.
        with closing(sqlite3.connect("", check_same_thread=False)) as seen:
            seen.execute("PRAGMA cache_size = -512")
            seen.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")
            for item in self.read():
                yield replace(item, id=_unused(seen, item.id.encode(errors="backslashreplace").decode()))


def _unused(seen: sqlite3.Connection, name: str) -> str:
    while True:
        seen.execute(_NOTE, [name])
        (times,) = seen.execute("SELECT times FROM seen WHERE id = ?", [name]).fetchone()
        if times == 1:
            return name
        name = f"{name}#{times}"
