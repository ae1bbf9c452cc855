"""Rows out of JSONL, Parquet and `kernel.json` files, a few at a time."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelvet.audit.sources.fields import BadRow, file_text
from kernelvet.audit.sources.tree import folders, named
from kernelvet.errors import one_line

MOST_LINE = 32 * 2**20  # characters
SAMPLE_FILE = "kernel.json"

_MOST_COUNTED = 2**30  # bytes of JSONL, unpacked
_PACKING = 8  # about what gzip gains on source code
_BATCH = 32
_UNDECODED = re.compile("[\udc80-\udcff]")

Record = tuple[str, dict[str, Any] | BadRow]  # first, the id of a row that brings none
Wanted = Callable[[str], bool]  # which columns will be looked at


@dataclass(frozen=True)
class Table:
    records: Callable[[Wanted], Iterator[Record]]
    count: Callable[[], int | None]


def file_table(shards: dict[str, Path]) -> Table:
    """The keys go before the rows' numbers in their ids."""

    def records(wanted: Wanted) -> Iterator[Record]:
        for prefix, path in shards.items():
            rows = _parquet_rows(path, wanted) if _is_parquet(path) else _jsonl_rows(path)
            for number, row in enumerate(rows, 1):
                yield f"{prefix}row-{number}", row

    def count() -> int | None:
        texts = [path for path in shards.values() if not _is_parquet(path) and path.exists()]
        if sum(path.stat().st_size * (_PACKING if _is_gzip(path) else 1) for path in texts) > _MOST_COUNTED:
            return None
        return sum(
            _parquet_count(path) if _is_parquet(path) else sum(1 for _ in _lines(path)) for path in shards.values()
        )

    return Table(records, count)


def sample_table(root: Path) -> Table:
    """A tree with a row in each `kernel.json`."""

    def files() -> Iterator[Path]:
        return (folder / name for folder, names in folders(root) if (name := named(names, SAMPLE_FILE)))

    def records(wanted: Wanted) -> Iterator[Record]:
        for path in files():
            name = path.parent.relative_to(root).as_posix()
            try:
                yield name, _parse(file_text(path, "sample"), path.name)
            except BadRow as error:
                yield name, error

    return Table(records, lambda: sum(1 for _ in files()))


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError:
        return b""  # The reader says why.


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or _start(path) == b"PAR1"


def _is_gzip(path: Path) -> bool:
    return _start(path).startswith(b"\x1f\x8b")


def _lines(path: Path) -> Iterator[tuple[int, str] | BadRow]:
    number = 0
    try:
        with gzip.open(path) if _is_gzip(path) else path.open("rb") as data:
            encoding = "utf-16" if data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
            with io.TextIOWrapper(data, encoding, errors="surrogateescape") as file:
                while line := file.readline(MOST_LINE + 1):
                    number += 1
                    if len(line.removesuffix("\n")) > MOST_LINE:
                        while line and not line.endswith("\n"):
                            line = file.readline(2**20)
                        yield BadRow(f"line {number} is longer than the limit of {MOST_LINE:,} characters")
                    elif (line := line.strip("\ufeff\x1a \t\n")) and not line.startswith("```"):
                        yield number, line
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        yield BadRow(f"{path.name} cannot be read past line {number}: {one_line(error)}")


def _jsonl_rows(path: Path) -> Iterator[dict[str, Any] | BadRow]:
    for line in _lines(path):
        yield line if isinstance(line, BadRow) else _parse(line[1], f"line {line[0]}")


def _parse(text: str, where: str) -> dict[str, Any] | BadRow:
    if not text.isascii() and _UNDECODED.search(text):
        return BadRow(f"{where} is not UTF-8 text")
    try:
        row = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        return BadRow(f"{where} is not JSON: {error.msg} (character {error.pos + 1})")
    except (ValueError, RecursionError) as error:
        return BadRow(f"{where} is not JSON: {one_line(error)}")
    return row if isinstance(row, dict) else BadRow(f"{where} is not a JSON object")


def _parquet(path: Path) -> Any:
    """The file, or why it does not open. Without a buffer, pyarrow reads a row group's column whole."""
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        return BadRow(f"{path.name} cannot be read as Parquet: {one_line(error)}")


def _parquet_count(path: Path) -> int:
    file = _parquet(path)
    if isinstance(file, BadRow):
        return 1
    with file:
        return int(file.metadata.num_rows)


def _parquet_rows(path: Path, wanted: Wanted) -> Iterator[dict[str, Any] | BadRow]:
    import pyarrow

    file = _parquet(path)
    if isinstance(file, BadRow):
        yield file
        return
    with file:
        columns = list(filter(wanted, file.schema_arrow.names))
        for group in range(file.num_row_groups):
            left = file.metadata.row_group(group).num_rows
            try:
                for batch in file.iter_batches(_BATCH, [group], columns, use_threads=False):
                    left -= batch.num_rows
                    yield from _batch_rows(batch)
            except (OSError, pyarrow.ArrowException) as error:
                damage = BadRow(f"row group {group} of {path.name} is damaged: {one_line(error)}")
                yield from (damage for _ in range(left))


def _batch_rows(batch: Any) -> list[dict[str, Any] | BadRow]:
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:
        if batch.num_rows == 1:
            return [BadRow(f"a value cannot be read: {one_line(error)}")]
        return [row for index in range(batch.num_rows) for row in _batch_rows(batch.slice(index, 1))]
