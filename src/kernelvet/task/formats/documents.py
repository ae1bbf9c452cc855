"""Reading JSON and YAML files, and the paths that they hold. Every refusal names the file and the field."""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from kernelvet.errors import UsageError
from kernelvet.source import unfenced

_KINDS = {dict: "a table", list: "a list", str: "text", bool: "true or false", int: "a whole number"}
_NEEDED: Any = object()
_LARGEST_SIZE = 2**40
_PART = re.compile(r"[^\x00-\x1f\\:\ud800-\udfff]{1,60}")
_DEEPEST = 8


@dataclass(frozen=True)
class Field:
    """A value, and where it stands."""

    value: Any
    file: str
    where: str = ""

    def wrong(self, wanted: str) -> UsageError:
        return self.refused(f"is {reprlib.repr(self.value)}; it must be {wanted}")

    def refused(self, why: str) -> UsageError:
        return UsageError(f"{self.file}: {self.where or 'the content'} {why}")

    def of(self, kind: type) -> Any:
        if type(self.value) is not kind:
            raise self.wrong(_KINDS[kind])
        return self.value

    def get(self, key: str, default: Any = _NEEDED) -> Field:
        """A null counts as absent."""
        value = self.of(dict).get(key)
        field = Field(default if value is None else value, self.file, f"{self.where}.{key}".lstrip("."))
        if field.value is _NEEDED:
            raise field.refused("is missing")
        return field

    def items(self) -> list[Field]:
        return [Field(value, self.file, f"{self.where}[{index}]") for index, value in enumerate(self.of(list))]

    def table(self) -> dict[str, Field]:
        if not all(type(key) is str and key.isprintable() for key in self.of(dict)):
            raise self.wrong("a table with names for keys")
        return {key: Field(value, self.file, f"{self.where}.{key}") for key, value in self.value.items()}

    def word(self, known: Iterable[str]) -> str:
        """Letter case makes no difference."""
        if (word := self.of(str).strip().lower()) not in (known := list(known)):
            raise self.refused(f"is {reprlib.repr(self.value)}; kernelvet serves only {', '.join(known)}")
        return str(word)

    def size(self) -> int:
        if not 0 <= self.of(int) <= _LARGEST_SIZE:
            raise self.wrong("from 0 to 2^40")
        return int(self.value)

    def scalar(self, *others: type) -> Any:
        finite = type(self.value) is float and math.isfinite(self.value)
        if not (finite or type(self.value) in (bool, *others) or (type(self.value) is int and abs(self.value) < 2**64)):
            raise self.wrong("a finite number" + " or text" * bool(others))
        return self.value

    def inner_path(self) -> str:
        """A path that stays inside the folder that it is written to."""
        path = PurePosixPath(self.of(str).replace("\\", "/"))
        plain = all(_PART.fullmatch(part) and part != ".." for part in path.parts)
        if path.is_absolute() or not plain or not 0 < len(path.parts) <= _DEEPEST:
            raise self.wrong(f"a relative path without '..', of up to {_DEEPEST} names of up to 60 characters")
        return str(path)


def from_json(text: str, file: str) -> Field:
    return _parsed(text, file, "JSON", lambda text: json.loads(text, strict=False), ValueError)


def from_yaml(text: str, file: str) -> Field:
    import yaml

    return _parsed(text, file, "YAML", yaml.safe_load, yaml.YAMLError)


def from_json_lines(text: str, file: str) -> list[Field]:
    """An object to a line; or objects over several lines, or a list of them, as an editor's formatter leaves them."""
    text, decoder, found, at = unfenced(text), json.JSONDecoder(strict=False), [], 0
    while start := re.compile(r"[^\s\ufeff]").search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{file} is not JSON: {error}") from None
        found += value if isinstance(value, list) else [value]
    return [Field(value, f"{file}, entry {number}") for number, value in enumerate(found, start=1)]


def _parsed(text: str, file: str, language: str, parse: Callable[[str], Any], fault: type[Exception]) -> Field:
    if not text.strip():
        raise UsageError(f"{file} is empty")
    causes = []
    for attempt in dict.fromkeys((text, unfenced(text))):  # A fence may also be part of a description.
        try:
            if isinstance(value := parse(attempt), dict):
                return Field(value, file)
            causes.append("it holds no table of fields")
        except (fault, ValueError, RecursionError) as error:
            causes.append(" ".join(str(error).split())[:300])
    raise UsageError(f"{file} cannot be read as {language}: {causes[-1]}")
