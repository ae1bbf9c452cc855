"""Accepted tasks and their replies, in an SQLite file that one server holds. A write is on disk when it returns."""

from __future__ import annotations

import dataclasses
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelvet.errors import UsageError
from kernelvet.server.order import Order
from kernelvet.server.replies import Reply

FORMAT = 1

_APPLICATION = int.from_bytes(b"kvet")
_TABLES = f"""
BEGIN;
CREATE TABLE unfinished (id TEXT PRIMARY KEY, submitted REAL NOT NULL, task TEXT NOT NULL);
CREATE TABLE tries (id TEXT PRIMARY KEY, count INTEGER NOT NULL);
CREATE TABLE finished (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT UNIQUE NOT NULL, fingerprint TEXT NOT NULL, terms TEXT NOT NULL, reply TEXT NOT NULL
);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Finished(NamedTuple):
    fingerprint: str
    terms: str  # the server's settings at the time
    reply: Reply


class Store:
    """It keeps the last `keep` replies. Every method may raise `sqlite3.Error`, and has then changed nothing."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self._keep = path, keep
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not path.exists():  # Closing a descriptor would give up this process's locks on the file.
                path.touch(0o600)
            self._db = sqlite3.connect(os.path.abspath(path), timeout=0, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise
        except (OSError, sqlite3.Error) as error:
            busy = getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
            cause = "another server has it" if busy else getattr(error, "strerror", error)
            raise UsageError(f"cannot use the store {path}: {cause}") from None

    def _prepare(self) -> None:
        self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE; COMMIT")
        ours, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (ours or version or tables):
            self._db.executescript(_TABLES)
        elif ours != _APPLICATION:
            raise sqlite3.Error("it is another program's database")
        elif version != FORMAT:
            raise sqlite3.Error(f"it has format {version}, and this kernelvet reads {FORMAT}; upgrade kernelvet")
        self._db.execute("PRAGMA journal_mode = WAL")

    def accept(self, orders: Iterable[Order], now: float) -> None:
        """All or none. Each replaces whatever had its id."""
        with self._db:
            for order in orders:
                self._forget(order.id)
                task = json.dumps(dataclasses.asdict(order))
                self._db.execute("INSERT INTO unfinished VALUES (?, ?, ?)", (order.id, now, task))

    def unfinished(self) -> Iterator[tuple[Order, float, int]]:
        """Each with when it was submitted, and how many tries it has had; the oldest first."""
        query = "SELECT task, submitted, count FROM unfinished LEFT JOIN tries USING (id) ORDER BY unfinished.rowid"
        for task, submitted, tries in self._db.execute(query).fetchall():
            yield Order(**json.loads(task)), submitted, tries or 0

    def count_tries(self, ids: Iterable[str], change: int) -> None:
        with self._db:
            self._db.executemany(
                "INSERT INTO tries VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET count = count + excluded.count",
                ((name, change) for name in ids),
            )

    def finish(self, name: str, result: Finished) -> None:
        with self._db:
            self._forget(name)
            values = (name, result.fingerprint, result.terms, json.dumps(result.reply))
            number = self._db.execute("INSERT INTO finished VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
            self._db.execute("DELETE FROM finished WHERE number <= ? - ?", (number, self._keep))

    def finished(self, name: str) -> Finished | None:
        found = self._db.execute("SELECT fingerprint, terms, reply FROM finished WHERE id = ?", (name,)).fetchone()
        return Finished(found[0], found[1], json.loads(found[2])) if found else None

    def _forget(self, name: str) -> None:
        for table in ("unfinished", "tries", "finished"):
            self._db.execute(f"DELETE FROM {table} WHERE id = ?", (name,))

    def close(self) -> None:
        self._db.close()
