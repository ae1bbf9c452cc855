"""From a table's columns to an item's fields, by a mapping or a preset."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelvet.audit.item import BadItem, Item
from kernelvet.audit.sources.fields import FIELDS, BadRow, label, make_item
from kernelvet.audit.sources.kernelbench import Problems
from kernelvet.audit.sources.presets import LAYOUTS, PRESETS, Preset
from kernelvet.audit.sources.source import Source
from kernelvet.audit.sources.tables import Table
from kernelvet.errors import UsageError

_SAMPLED = 100  # rows, in which every column that is asked for must appear
_TEXTS = ("reference", "candidate")
_MISSING: Any = object()

Rows = list[dict[str, Any]]


def open_table(
    given: str, table: Table, preset: str | None, columns: Mapping[str, str], references: Path | None, entry: str | None
) -> Source:
    sample = _sample(given, table)
    preset = preset or (None if columns.keys() & _TEXTS else _detect(sample))
    layout = LAYOUTS[preset] if preset else None
    if layout:
        if columns.keys() & _TEXTS:
            raise UsageError(f"the preset {preset} makes the reference and the candidate; drop it to map them yourself")
        _require(given, sample, layout.needs, f"The preset {preset} needs {', '.join(layout.needs)}")
        mapping = {**layout.columns, **columns}
    else:
        mapping = {field: field for field in FIELDS} | dict(columns)
        advice = f"Pass --column reference=NAME --column candidate=NAME, or a --preset ({', '.join(PRESETS)})"
        _require(given, sample, tuple(mapping[field] for field in _TEXTS), advice)
    _require(given, sample, tuple(columns.values()), "A dotted path such as a.b reaches inside a column")
    problems = Problems(references) if layout and layout.joins else None
    if references and not problems:
        raise UsageError(f"{given} holds its own references; drop --references")
    paths = [path.lower() for path in (*mapping.values(), *(layout.needs if layout else ()))]

    def wanted(column: str) -> bool:
        return any(f"{path}.".startswith(f"{column.strip().lower()}.") for path in paths)

    def read() -> Iterator[Item | BadItem]:
        for name, row in table.records(wanted):
            yield (
                BadItem(name, str(row))
                if isinstance(row, BadRow)
                else _item(name, row, mapping, layout, problems, entry)
            )

    return Source(read, table.count())


def _item(
    name: str,
    row: dict[str, Any],
    mapping: Mapping[str, str],
    layout: Preset | None,
    problems: Problems | None,
    entry: str | None,
) -> Item | BadItem:
    get = functools.partial(_value, row)
    fields = {field: get(path) for field, path in mapping.items()} | ({"entry": entry} if entry else {})
    try:
        own = label(fields.get("id"), "the id")
        name = own or (layout.name(get) if layout else "") or name
        return make_item(name, layout.convert(get, problems) | fields if layout else fields)
    except BadRow as error:
        return BadItem(name, str(error))


def _sample(given: str, table: Table) -> Rows:
    first = [row for _, row in itertools.islice(table.records(lambda column: True), _SAMPLED)]
    if not first:
        raise UsageError(f"{given} has no rows")
    if rows := [row for row in first if not isinstance(row, BadRow)]:
        return rows
    raise UsageError(f"{given} has no readable row: {first[0]}. A table is Parquet, or JSONL with one object a line")


def _has(sample: Rows, path: str) -> bool:
    return any(_find(row, path) is not _MISSING for row in sample)


def _detect(sample: Rows) -> str | None:
    if all(_has(sample, field) for field in _TEXTS):
        return None
    return next((name for name, layout in LAYOUTS.items() if all(_has(sample, need) for need in layout.needs)), None)


def _require(given: str, sample: Rows, paths: tuple[str, ...], advice: str) -> None:
    if absent := [path for path in paths if not _has(sample, path)]:
        names = list(dict.fromkeys(repr(column[:60]) for row in sample for column in row))
        present = ", ".join(names[:40]) or "none"
        raise UsageError(f"{given} has no column {' or '.join(map(repr, absent))}; it has {present}. {advice}")


def _value(row: dict[str, Any], path: str) -> Any:
    found = _find(row, path)
    return None if found is _MISSING else found


def _find(value: Any, path: str) -> Any:
    """Follows keys in any letter case, and positions in lists. A key may itself hold dots."""
    if value is None or value is _MISSING:
        return value
    steps = path.split(".")
    for taken in range(len(steps), 0, -1):
        child = _child(value, ".".join(steps[:taken]))
        if child is not _MISSING:
            return _find(child, ".".join(steps[taken:])) if steps[taken:] else child
    return _MISSING


def _child(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        if key in value:
            return value[key]
        return next((child for name, child in value.items() if name.strip().lower() == key.lower()), _MISSING)
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", key) and -len(value) <= int(key) < len(value):
        return value[int(key)]
    return _MISSING
