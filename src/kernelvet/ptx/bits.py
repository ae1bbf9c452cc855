"""Integer arithmetic on values of which only some bits are known, for all the threads of a block at once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

ALL = np.uint64(2**64 - 1)
_NONE = np.uint64(0)


class Bits(NamedTuple):
    """Two uint64 arrays, with an element for each thread or one for all. `value` is 0 wherever `known` is."""

    value: np.ndarray
    known: np.ndarray

    @property
    def exact(self) -> np.ndarray:
        return self.known == ALL

    def field(self, low: int, width: int) -> Bits:
        return truncate(Bits(self.value >> np.uint64(low), self.known >> np.uint64(low)), width)

    def single(self) -> int | None:
        """The value, if it is known and the same for every thread."""
        return int(self.value[0]) if self.exact.all() and (self.value == self.value[0]).all() else None


def exactly(value: Any) -> Bits:
    array = np.array([value % 2**64], np.uint64) if isinstance(value, int) else value.astype(np.uint64)
    return Bits(array, np.full(array.shape, ALL))


UNKNOWN = Bits(np.zeros(1, np.uint64), np.zeros(1, np.uint64))


def _where_known(value: np.ndarray, known: np.ndarray) -> Bits:
    value = value & known
    return Bits(value, known if known.shape == value.shape else np.broadcast_to(known, value.shape))


def _if(condition: np.ndarray, value: np.ndarray) -> Bits:
    return _where_known(value.astype(np.uint64), np.where(condition, ALL, _NONE))


def truncate(a: Bits, width: int) -> Bits:
    mask = np.uint64(2**width - 1)
    return Bits(a.value & mask, a.known | ~mask)


def extend(a: Bits, width: int, signed: bool) -> Bits:
    """From `width` bits to 64."""
    if not signed:
        return truncate(a, width)
    spare = 64 - width
    value, known = (((part << np.uint64(spare)).view(np.int64) >> spare).view(np.uint64) for part in a)
    return Bits(value, known)


def join(a: Bits, b: Bits) -> Bits:
    """What is known of a value that may be either."""
    return _where_known(a.value, a.known & b.known & ~(a.value ^ b.value))


def may_equal(a: Bits, b: Bits) -> np.ndarray:
    return (a.value ^ b.value) & a.known & b.known == 0


def select(a: Bits, b: Bits, condition: Bits) -> Bits:
    decided, first, either = condition.known & 1 == 1, condition.value & 1 == 1, join(a, b)
    value, known = (np.where(decided, np.where(first, x, y), z) for x, y, z in zip(a, b, either))
    return Bits(value, known)


def invert(a: Bits) -> Bits:
    return _where_known(~a.value, a.known)


def both(a: Bits, b: Bits) -> Bits:
    return _where_known(a.value & b.value, (a.known & b.known) | (a.known & ~a.value) | (b.known & ~b.value))


def either(a: Bits, b: Bits) -> Bits:
    return _where_known(a.value | b.value, (a.known & b.known) | a.value | b.value)


def differ(a: Bits, b: Bits) -> Bits:
    return _where_known(a.value ^ b.value, a.known & b.known)


def add(a: Bits, b: Bits) -> Bits:
    """A carry is known where the least and the greatest possible sums agree on it."""
    greatest_a, greatest_b = a.value | ~a.known, b.value | ~b.known
    least = a.value + b.value
    carries_differ = (least ^ a.value ^ b.value) ^ ((greatest_a + greatest_b) ^ greatest_a ^ greatest_b)
    return _where_known(least, a.known & b.known & ~carries_differ)


def subtract(a: Bits, b: Bits) -> Bits:
    return invert(add(invert(a), b))


def multiply(a: Bits, b: Bits) -> Bits:
    return _if(a.exact & b.exact, a.value * b.value)


def divide(a: Bits, b: Bits, remainder: bool) -> Bits:
    """Known only where neither is negative, so that signed and unsigned agree."""
    known = a.exact & b.exact & (b.value != 0) & ((a.value | b.value) >> np.uint64(63) == 0)
    return _if(known, np.divmod(a.value, np.maximum(b.value, np.uint64(1)))[remainder])


def shift_left(a: Bits, by: Bits) -> Bits:
    usable, count = by.exact & (by.value < 64), by.value & np.uint64(63)
    return _where_known(a.value << count, np.where(usable, ~(~a.known << count), _NONE))


def shift_right(a: Bits, by: Bits, signed: bool) -> Bits:
    usable, count = by.exact & (by.value < 64), by.value & np.uint64(63)
    kind = np.int64 if signed else np.uint64
    value, unknown = ((part.astype(kind) >> count.astype(kind)).astype(np.uint64) for part in (a.value, ~a.known))
    return _where_known(value, np.where(usable, ~unknown, _NONE))


_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("lt", "lo"), operator.lt),
    **dict.fromkeys(("le", "ls"), operator.le),
    **dict.fromkeys(("gt", "hi"), operator.gt),
    **dict.fromkeys(("ge", "hs"), operator.ge),
}


def compare(relation: str, a: Bits, b: Bits, signed: bool) -> Bits:
    exact = a.exact & b.exact
    if relation in ("eq", "ne"):
        same = may_equal(a, b)
        return _if(exact | ~same, same == (relation == "eq"))
    if relation not in _ORDERS:
        return UNKNOWN
    kind = np.int64 if signed else np.uint64
    return _if(exact, _ORDERS[relation](a.value.astype(kind), b.value.astype(kind)))
