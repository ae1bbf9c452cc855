"""From loose values to an item. Every reader ends here, so all have the same limits."""

from __future__ import annotations

import contextlib
import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelvet.audit.item import Item, digest
from kernelvet.errors import UsageError
from kernelvet.source import MAX_BYTES, read_text

FIELDS = ("id", "problem", "reference", "candidate", "entry", "accepted", "speedup")
ENTRY = "ModelNew"

_MOST_LABEL = 300
_TRUTHS = {"": None} | dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)


class BadRow(Exception):
    """One row cannot be used. The reading goes on."""


def make_item(name: str, fields: Mapping[str, Any], paths: tuple[str, str] | None = None) -> Item:
    reference = text(fields.get("reference"), "the reference")
    return Item(
        id=name,
        problem=label(fields.get("problem"), "the problem") or digest(reference)[:12],
        reference=reference,
        candidate=text(fields.get("candidate"), "the candidate"),
        entry=class_name(fields.get("entry")) or ENTRY,
        accepted=_truth(fields.get("accepted")),
        paths=paths,
        recorded={key: value for key in ("runtime", "speedup") if (value := _measure(fields.get(key)))} or None,
    )


def _measure(value: Any) -> float | None:
    """Sources mark a kernel that they did not time in many ways: -1, 0, NaN, "n/a"."""
    with contextlib.suppress(ValueError):
        number = float(str(value).strip().rstrip("xX\N{MULTIPLICATION SIGN}"))
        return number if 0 < number < math.inf else None
    return None


def file_text(path: Path, role: str) -> str:
    try:
        return read_text(path, role)
    except UsageError as error:
        raise BadRow(str(error)) from None


def text(value: Any, what: str) -> str:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise BadRow(f"{what} is not UTF-8 text") from None
    if _absent(value):
        raise BadRow(f"{what} is missing")
    if not isinstance(value, str) or "\0" in value:
        raise BadRow(f"{what} is not text: {reprlib.repr(value)}")
    data = value.encode(errors="replace")
    if len(data) > MAX_BYTES:
        raise BadRow(f"{what} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    clean = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    if not clean.strip():
        raise BadRow(f"{what} is empty")
    return clean


def label(value: Any, what: str) -> str:
    """A short name, or "" if there is none. pandas stores whole numbers as floats once one is missing."""
    if _absent(value):
        return ""
    if isinstance(value, list | dict):
        raise BadRow(f"{what} is neither text nor a number: {reprlib.repr(value)}")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    name = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    if len(name) > _MOST_LABEL:
        raise BadRow(f"{what} is longer than the limit of {_MOST_LABEL} characters")
    return name.strip().encode(errors="backslashreplace").decode()


def class_name(value: Any) -> str:
    name = label(value, "the entry")
    if name and not name.isidentifier():
        raise BadRow(f"the entry {name!r} is not the name of a class")
    return name


def whole_number(value: Any, what: str) -> int:
    name = label(value, what)
    if not name.isdecimal():
        raise BadRow(f"{what} is not a whole number: {reprlib.repr(value)}")
    return int(name)


def is_positive(value: Any, what: str) -> bool | None:
    try:
        return float(name) > 0 if (name := label(value, what)) else None
    except ValueError:
        raise BadRow(f"{what} is not a number: {reprlib.repr(value)}") from None


def _truth(value: Any) -> bool | None:
    try:
        return _TRUTHS[label(value, "accepted").lower()]
    except KeyError:
        raise BadRow(f"accepted is {reprlib.repr(value)}; it takes true, false, yes, no, 1, 0 or nothing") from None


def _absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
