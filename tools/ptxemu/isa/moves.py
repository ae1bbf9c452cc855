"""Moves, comparisons and selections, which serve every type."""

from collections.abc import Callable

import numpy as np

from ptxemu.errors import Unsupported
from ptxemu.isa.decoding import DTYPES, FLOATS, INTEGERS, Decoding, Run, decodes, elements
from ptxemu.isa.formats import UNPACK, flushed
from ptxemu.machine.block import Block
from ptxemu.machine.registers import Mask

_ORDERED: dict[str, Callable[..., np.ndarray]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
# Each of these is true where one side is a NaN, and so is the negation of an ordered comparison.
_UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


@decodes("mov")
def move(d: Decoding) -> Run:
    kind = d.choice("pred", *INTEGERS, *FLOATS)
    result, source = d.take_operands(2)
    if result.startswith("{"):
        return _split(d, kind, elements(result), source)
    if source.startswith("{"):
        return _join(d, kind, result, elements(source))
    return d.compute(kind, lambda a: a, kind)


def _part_kind(kind: str, parts: list[str]) -> str:
    part = f"b{DTYPES[kind].itemsize * 8 // len(parts)}"
    if part not in DTYPES:
        raise Unsupported(f"a .{kind} in {len(parts)} parts")
    return part


def _split(d: Decoding, kind: str, parts: list[str], whole: str) -> Run:
    part = _part_kind(kind, parts)
    pieces = d.source(whole, kind).view(DTYPES[part]).reshape(-1, len(parts)).T
    copies = [(d.target(name, part), piece) for name, piece in zip(parts, pieces)]
    return _copying(copies)


def _join(d: Decoding, kind: str, whole: str, parts: list[str]) -> Run:
    part = _part_kind(kind, parts)
    pieces = d.target(whole, kind).view(DTYPES[part]).reshape(-1, len(parts)).T
    return _copying([(piece, d.source(name, part)) for name, piece in zip(parts, pieces)])


def _copying(copies: list[tuple[np.ndarray, np.ndarray]]) -> Run:
    def run(block: Block, mask: Mask) -> None:
        for target, source in copies:
            np.copyto(target, source, "unsafe", mask)

    return run


@decodes("cvta")
def convert_address(d: Decoding) -> Run:
    """An address is the same number in its own space and in the generic one."""
    d.option("to")
    d.choice("global", "shared", "shared::cta", "param")
    kind = d.choice("u32", "u64")
    return d.compute(kind, lambda a: a, kind)


@decodes("selp")
def select(d: Decoding) -> Run:
    kind = d.choice(*INTEGERS, "f32", "f64")

    def selected(a: np.ndarray, b: np.ndarray, condition: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    return d.compute(kind, selected, kind, kind, "pred")


@decodes("setp")
def compare(d: Decoding) -> Run:
    name = d.choice(*_ORDERED, *_UNSIGNED, *_UNORDERED)
    kind = d.choice(*INTEGERS, "f32", "f64", "f16", "bf16")
    test = _ORDERED[_UNSIGNED.get(name) or _UNORDERED.get(name) or name]
    if kind in INTEGERS:
        return d.compute("pred", test, kind, kind)
    flushes, negated = d.option("ftz"), name in _UNORDERED

    def compared(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = UNPACK[kind](a), UNPACK[kind](b)
        return (test(flushed(a), flushed(b)) if flushes else test(a, b)) ^ negated

    return d.compute("pred", compared, kind, kind)
