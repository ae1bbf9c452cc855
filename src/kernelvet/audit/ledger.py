"""Writing an audit's folder, so that a crash at any moment loses no finished row and doubles none.

A kernel's first row is appended to the results. A later one is appended to the replacements, which readers lay over
the results, and which a clean end merges into them with one rename.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kernelvet.audit import store
from kernelvet.audit.item import TIMINGS, Item, Settings, digest, kept_as
from kernelvet.audit.row import FORMAT, Row
from kernelvet.errors import UsageError

_LOCK = ".lock"
_MAY_GROW = ("gates", "profiles")


class Ledger:
    def __init__(self, folder: Path, settings: Settings) -> None:
        """`settings` may add gates, profiles and timing to the folder's, and must agree with it on the rest."""
        self.folder = Path(folder)
        with self._writing(), contextlib.ExitStack() as stack:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                fcntl.flock(stack.enter_context((self.folder / _LOCK).open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another audit is writing to {folder}; wait for it, or give another --out") from None
            self.settings = self._settle(settings)
            if not (self.folder / store.RESULTS).exists():
                packed = (self.folder / store.PACKED).exists()
                _put(self.folder / store.RESULTS, map(_line, store.rows(self.folder) if packed else ()))
            self._first = stack.enter_context(contextlib.closing(_Log(self.folder / store.RESULTS)))
            self._later = stack.enter_context(contextlib.closing(_Log(self.folder / store.REPLACEMENTS)))
            self._open = stack.pop_all()

    def _settle(self, wanted: Settings) -> Settings:
        path = self.folder / store.SETTINGS
        stored: dict[str, Any] = {}
        if path.exists():
            earlier = store.settings(self.folder)
            if (wanted := agree(earlier, wanted, self.folder)) == earlier:
                return wanted
            stored = json.loads(path.read_bytes())
        elif any((self.folder / name).exists() for name in (store.RESULTS, store.PACKED)):
            raise UsageError(f"{self.folder} holds results but no {store.SETTINGS}; give another --out")
        _put(path, [json.dumps(stored | {"format": FORMAT, "settings": asdict(wanted)}, indent=2).encode(), b"\n"])
        return wanted

    def get(self, name: str) -> Row | None:
        return self._later.get(name) or self._first.get(name)

    def add(self, row: Row, item: Item | None = None) -> None:
        """The row, and the item's texts, are on the disk when this returns."""
        if item:
            self.keep(item)
        with self._writing():
            (self._first if self._first.places.get(row["id"]) is None else self._later).append(row)

    def keep(self, item: Item) -> None:
        with self._writing():
            for text in (item.reference, item.candidate):
                path, content = self.folder / kept_as(digest(text)), text.encode(errors="replace")
                if not path.exists() or path.read_bytes() != content:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    _put(path, [content])

    def close(self) -> None:
        with self._writing(), self._open:
            if self._later.size:
                _put(self.folder / store.RESULTS, map(_line, store.rows(self.folder)))
            (self.folder / store.REPLACEMENTS).unlink()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"cannot write to {self.folder}: {error.strerror or error}"
            raise UsageError(f"{cause}. Finished rows are kept, and the same command resumes") from None
        except sqlite3.Error as error:
            raise UsageError(f"cannot keep an index in the temporary folder: {error}") from None


def agree(stored: Settings, wanted: Settings, folder: Path) -> Settings:
    for name, value in asdict(stored).items():
        if name not in (*_MAY_GROW, "time") and getattr(wanted, name) != value:
            raise UsageError(
                f"{folder} was audited with {name} = {value}, not {getattr(wanted, name)}; "
                "leave that option out, or give another --out"
            )
    gates, profiles = (tuple(dict.fromkeys((*getattr(stored, name), *getattr(wanted, name)))) for name in _MAY_GROW)
    return replace(stored, gates=gates, profiles=profiles, time=max(stored.time, wanted.time, key=TIMINGS.index))


class _Log:
    """A file of rows that only grows."""

    def __init__(self, path: Path) -> None:
        self.places = store.Places()
        self.size = 0
        with contextlib.ExitStack() as stack:
            stack.callback(self.places.close)
            self._writer = stack.enter_context(path.open("ab", buffering=0))
            self._path = path
            _sync(path.parent)
            with path.open("rb") as file:
                for start, end, row in store.scan(file):
                    self.places.put(row["id"], start)
                    self.size = end
                file.seek(max(self.size - 1, 0))
                unended = self.size and file.read(1) != b"\n"
            self._writer.truncate(self.size)
            if unended:
                self._write(b"\n")
            self._open = stack.pop_all()

    def get(self, name: str) -> Row | None:
        if (start := self.places.get(name)) is None:
            return None
        with self._path.open("rb") as file:
            return store.row_at(file, start)

    def append(self, row: Row) -> None:
        start = self.size
        self._write(_line(row))
        self.places.put(row["id"], start)

    def _write(self, data: bytes) -> None:
        try:
            left = memoryview(data)
            while left:
                left = left[self._writer.write(left) :]
            os.fsync(self._writer.fileno())
        except BaseException:
            self._writer.truncate(self.size)
            raise
        self.size += len(data)

    def close(self) -> None:
        self._open.close()


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _put(path: Path, pieces: Iterable[bytes]) -> None:
    """The whole file, or none of it."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync(path.parent)


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some network file systems sync no folder.
        os.fsync(handle)
    os.close(handle)
