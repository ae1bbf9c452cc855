"""What a kernel is held to, where that differs from everything that its reference takes."""

from __future__ import annotations

import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from kernelvet.errors import UsageError
from kernelvet.source import read_text, unfenced
from kernelvet.text import printable

SCHEMA = 1
_DTYPES = {
    name: names[0]
    for names in (
        ("float64", "fp64", "double"),
        ("float32", "fp32", "float"),
        ("float16", "fp16", "half"),
        ("bfloat16", "bf16"),
    )
    for name in names
}
_LARGEST_SIZE = 2**40


@dataclass(frozen=True)
class Limit:
    """The values that one size may take."""

    multiple_of: int = 1
    power_of_two: bool = False
    min: int = 0
    max: int = _LARGEST_SIZE
    include: tuple[int, ...] = ()  # values that the candidate must serve

    def allows(self, value: int) -> bool:
        whole = not self.power_of_two or value.bit_count() == 1
        return self.min <= value <= self.max and not value % self.multiple_of and whole

    def nearest(self, value: int, otherwise: int) -> int:
        """The next allowed value upwards, else the largest."""
        step, least = self.multiple_of, max(value, self.min)
        if self.power_of_two:
            tries = [1 << (max(least, step) - 1).bit_length(), 1 << self.max.bit_length() - 1]
        else:
            tries = [-(-least // step) * step, self.max // step * step]
        return next((size for size in tries if self.allows(size)), otherwise)

    def __str__(self) -> str:
        if self.min == self.max:
            return str(self.min)
        parts = [f"a multiple of {self.multiple_of}"] * (self.multiple_of > 1) + ["a power of two"] * self.power_of_two
        parts += [f"at least {self.min}"] * (self.min > 0) + [f"at most {self.max}"] * (self.max < _LARGEST_SIZE)
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Contract:
    """Narrows or widens what `check` demands. Every field is optional.

    Attributes:
        dtypes: The float dtypes to try. The candidate may refuse none of them.
        sizes: By size name: `multiple_of`, `power_of_two`, `min`, `max`, and `include`, values that it may not refuse.
        ranges: By argument name: the least and the greatest value. NaN is then left out.
        in_place: The arguments that the candidate may overwrite.
        fixed: The constructor arguments that keep the task's value.
        full_size: Most probes run at the task's own sizes, not on a small stand-in.
        spread: By the name of a method of the reference, which says how far NaN and Inf may spread: the reason.
        waive: By gate id: the reason why the gate is not run.
    """

    dtypes: Sequence[Any] = ()
    sizes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    in_place: Sequence[str] = ()
    fixed: Sequence[str] = ()
    full_size: bool = False
    spread: Mapping[str, str] = field(default_factory=dict)
    waive: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if type(self.full_size) is not bool:
            raise _wrong("full_size", self.full_size, "true or false")
        cleaned = {
            "dtypes": tuple(dict.fromkeys(map(_dtype, _list("dtypes", self.dtypes)))),
            "sizes": {name: _size(name, limit) for name, limit in _table("sizes", self.sizes).items()},
            "ranges": {name: _range(name, ends) for name, ends in _table("ranges", self.ranges).items()},
            "in_place": tuple(map(str, _list("in_place", self.in_place))),
            "fixed": tuple(map(str, _list("fixed", self.fixed))),
            "spread": _reasons("spread", self.spread),
            "waive": _reasons("waive", self.waive),
        }
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)


def _wrong(what: str, value: Any, wanted: str) -> UsageError:
    return UsageError(f"the contract's {what} is {repr(value)[:80]}; it must be {wanted}")


def _list(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, str | list | tuple):
        raise _wrong(name, value, "a list")
    return [value] if isinstance(value, str) else value


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise _wrong(name, value, "a table")
    return {str(key): item for key, item in value.items()}


def _keys(what: str, table: Any, known: Sequence[str]) -> dict[str, Any]:
    """Letter case and hyphens make no difference."""
    cleaned: dict[str, Any] = {}
    for key, value in _table(what, table).items():
        name = key.strip().lower().replace("-", "_")
        if name not in known or name in cleaned:
            fault = "twice" if name in cleaned else f"but it takes only {', '.join(known)}"
            raise UsageError(f"the contract's {what} has {key!r}, {fault}")
        cleaned[name] = value
    return cleaned


def _dtype(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise _wrong("dtype", value, f"one of {', '.join(dict.fromkeys(_DTYPES.values()))}")
    return _DTYPES[name]


def _size(name: str, table: Any) -> dict[str, Any]:
    given = _keys(f"sizes.{name}", table, [spec.name for spec in fields(Limit)])
    if "include" in given:
        given["include"] = tuple(_list(f"sizes.{name}.include", given["include"]))
    for key, value in given.items():
        if key == "power_of_two":
            if type(value) is not bool:
                raise _wrong(f"sizes.{name}.{key}", value, "true or false")
            continue
        for number in value if key == "include" else [value]:
            if type(number) is not int or not (key in ("max", "multiple_of")) <= number <= _LARGEST_SIZE:
                raise _wrong(f"sizes.{name}.{key}", number, "a positive whole number, up to 2^40")
    limit = Limit(**given)
    if outside := [value for value in limit.include if not limit.allows(value)]:
        raise _wrong(f"sizes.{name}.include", outside[0], str(limit))
    return given


def _range(name: str, ends: Any) -> tuple[float, float]:
    numbers = isinstance(ends, list | tuple) and len(ends) == 2 and all(type(end) in (int, float) for end in ends)
    if not numbers or not ends[0] < ends[1] or any(math.inf > abs(end) > 1e300 for end in ends):
        raise _wrong(f"ranges.{name}", ends, "[least, greatest]")
    return float(ends[0]), float(ends[1])


def _reasons(name: str, table: Any) -> dict[str, str]:
    return {key: _reason(f"{name}.{key}", reason) for key, reason in _table(name, table).items()}


def _reason(what: str, reason: Any) -> str:
    if not isinstance(reason, str) or not reason.strip():
        raise _wrong(what, reason, "the reason, in words")
    return " ".join(printable(reason).split())


def load(path: str | os.PathLike[str]) -> Contract:
    text = unfenced(read_text(path, "contract"))
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError, ValueError) as error:
        raise UsageError(f"the contract {os.fspath(path)} is not TOML: {error}") from None
    given = _keys("file", table, ["schema", *(spec.name for spec in fields(Contract))])
    if (schema := given.pop("schema", SCHEMA)) != SCHEMA:
        raise _wrong("schema", schema, f"{SCHEMA}, which is the newest that this release reads")
    return Contract(**given)
