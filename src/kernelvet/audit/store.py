"""Reading an audit's folder. `audit.ledger` writes it."""

from __future__ import annotations

import contextlib
import gzip
import json
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import IO

from kernelvet.audit.item import Item, Settings, digest, kept_as
from kernelvet.audit.row import FORMAT, Row
from kernelvet.errors import UsageError

RESULTS = "results.jsonl"
PACKED = "results.jsonl.gz"
REPLACEMENTS = "replacements.jsonl"  # Newer rows of kernels that RESULTS already holds, until they are merged into it.
SETTINGS = "audit.json"


def rows(folder: Path) -> Iterator[Row]:
    """One row a kernel, the newest. An audit may be running meanwhile."""
    folder = Path(folder)
    with contextlib.ExitStack() as stack:
        # In this order, a merge between the two openings loses nothing.
        newer = _open(folder / REPLACEMENTS, stack)
        results = _open(folder / RESULTS, stack) or _open(folder / PACKED, stack)
        if results is None:
            raise UsageError(f"{folder} holds no {RESULTS}; give the --out folder of an audit")
        places = stack.enter_context(contextlib.closing(Places()))
        for start, _, row in scan(newer) if newer else ():
            places.put(row["id"], start)
        for _, _, row in scan(results):
            place = places.get(row["id"]) if newer else None
            yield row_at(newer, place) if newer and place is not None else row


def settings(folder: Path) -> Settings:
    path = Path(folder) / SETTINGS
    try:
        stored = json.loads(path.read_bytes())
        _refuse_newer(stored["format"], str(path))
        known = {field.name for field in fields(Settings)}
        given = {name: value for name, value in stored["settings"].items() if name in known}
        given.update({name: tuple(given[name]) for name in ("gates", "profiles") if name in given})
        return Settings(**given)
    except FileNotFoundError:
        raise UsageError(f"{folder} holds no {SETTINGS}; give the --out folder of an audit") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not an audit's settings ({type(error).__name__}: {error})") from None


def item(folder: Path, row: Row) -> Item | None:
    """None unless the folder keeps both texts as they were judged."""
    texts = []
    for role in ("reference", "candidate"):
        try:
            sha256 = row["sha256"][role]
            texts.append((Path(folder) / kept_as(sha256)).read_bytes().decode())
        except (KeyError, OSError, UnicodeDecodeError):
            return None
        if digest(texts[-1]) != sha256:
            return None
    names = (row.get("reference", ""), row.get("candidate", ""))
    in_place = names[1] != kept_as(row["sha256"]["candidate"]) and all(Path(name).is_file() for name in names)
    entry, paths = row.get("entry", "ModelNew"), names if in_place else None
    return Item(
        row["id"], row["problem"], texts[0], texts[1], entry, row["accepted"], paths, recorded=row.get("recorded")
    )


def scan(file: IO[bytes]) -> Iterator[tuple[int, int, Row]]:
    """Each row, with the offsets of its start and end. Only the last line may be damaged."""
    end, damaged = 0, None
    try:
        for number, line in enumerate(file, 1):
            start, end = end, end + len(line)
            if not line.strip():
                continue
            if damaged:
                raise UsageError(f"line {damaged} of {file.name} is not a row; delete it, and its kernel is redone")
            if (row := _parse(line, f"line {number} of {file.name}")) is not None:
                yield start, end, row
            elif line.endswith(b"\n"):
                damaged = number
            else:
                return  # A writer may be about to finish it.
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {file.name}: {error}") from None


def row_at(file: IO[bytes], start: int) -> Row:
    file.seek(start)
    return dict(json.loads(file.readline()))


def _parse(line: bytes, where: str) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict) or not isinstance(row.get("format"), int):
        raise UsageError(f"{where} is not a row of an audit: it has no format")
    _refuse_newer(row["format"], where)
    if not isinstance(row.get("id"), str):
        raise UsageError(f"{where} is not a row of an audit: it has no id")
    return row


def _refuse_newer(found: int, where: str) -> None:
    if found > FORMAT:
        raise UsageError(f"{where} has format {found}, and this kernelvet reads up to {FORMAT}; upgrade it")


def _open(path: Path, stack: contextlib.ExitStack) -> IO[bytes] | None:
    try:
        file: IO[bytes] = gzip.open(path) if path.suffix == ".gz" else path.open("rb")  # type: ignore[assignment]  # noqa: SIM115
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return stack.enter_context(file)


class Places:
    """A number for each id, in a temporary file, so that memory does not grow with the rows."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.executescript(
            "pragma journal_mode = off; create table places (id blob primary key, place integer) without rowid"
        )

    def put(self, name: str, place: int) -> None:
        self._table.execute("replace into places values (?, ?)", (_key(name), place))

    def get(self, name: str) -> int | None:
        found = self._table.execute("select place from places where id = ?", (_key(name),)).fetchone()
        return found and int(found[0])

    def close(self) -> None:
        self._table.close()


def _key(name: str) -> bytes:
    return name.encode(errors="surrogatepass")
