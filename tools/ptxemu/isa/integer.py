"""Integer and bitwise arithmetic."""

from collections.abc import Callable

import numpy as np

from ptxemu.errors import Unsupported
from ptxemu.isa.decoding import DTYPES, INTEGERS, Decoding, Run, decodes


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """PTX rounds a quotient toward zero, and numpy down."""
    return (a - np.fmod(a, b)) // b


_BINARY: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _quotient,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_UNARY = {"neg": np.negative, "abs": np.abs, "not": np.invert}


@decodes(*_BINARY)
def binary(d: Decoding) -> Run:
    kind = d.choice("pred", *INTEGERS)
    return d.compute(kind, _BINARY[d.name], kind, kind)


@decodes(*_UNARY)
def unary(d: Decoding) -> Run:
    kind = d.choice("pred", *INTEGERS)
    return d.compute(kind, _UNARY[d.name], kind)


@decodes("shl", "shr")
def shift(d: Decoding) -> Run:
    """As in PTX, numpy shifts everything out when the amount exceeds the width."""
    kind = d.choice(*INTEGERS)
    move = np.left_shift if d.name == "shl" else np.right_shift
    if kind in ("b32", "u32", "b64", "u64"):
        return d.compute(kind, move, kind, "u32")
    return d.compute(kind, lambda a, amount: move(a, np.minimum(amount, 64).astype(a.dtype)), kind, "u32")


@decodes("shf")
def funnel_shift(d: Decoding) -> Run:
    left, wraps = d.choice("l", "r") == "l", d.choice("wrap", "clamp") == "wrap"
    d.require("b32")

    def shifted(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        both = high.astype(np.uint64) << 32 | low
        amount = amount % 32 if wraps else np.minimum(amount, 32)
        return both << amount >> 32 if left else both >> amount

    return d.compute("b32", shifted, "b32", "b32", "u32")


@decodes("mul", "mad")
def multiply(d: Decoding) -> Run:
    part, kind = d.choice("lo", "hi", "wide"), d.choice(*INTEGERS)
    bits = DTYPES[kind].itemsize * 8
    doubled = f"{kind[0]}{2 * bits}"
    if part == "wide" and bits == 64:
        raise Unsupported("a product of 128 bits")

    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if part == "lo":
            return a * b
        exact = DTYPES.get(doubled, np.dtype(object))
        whole = a.astype(exact) * b.astype(exact)
        return whole if part == "wide" else (whole >> bits).astype(a.dtype)

    result = doubled if part == "wide" else kind
    if d.name == "mul":
        return d.compute(result, product, kind, kind)
    return d.compute(result, lambda a, b, c: product(a, b) + c, kind, kind, result)


@decodes("bfe")
def extract_field(d: Decoding) -> Run:
    kind = d.choice("u32", "s32", "u64", "s64")
    bits = DTYPES[kind].itemsize * 8

    def field(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = (bits - np.minimum(length % 256, bits)).astype(a.dtype)
        return a >> (start % 256).astype(a.dtype) << spare >> spare

    return d.compute(kind, field, kind, "u32", "u32")


@decodes("bfi")
def insert_field(d: Decoding) -> Run:
    kind = d.choice("b32", "b64")

    def inserted(field: np.ndarray, into: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        place = ((np.ones_like(into) << length % 256) - 1) << start % 256
        return into & ~place | field << start % 256 & place

    return d.compute(kind, inserted, kind, kind, "u32", "u32")


@decodes("lop3")
def three_input_logic(d: Decoding) -> Run:
    d.require("b32")
    table = d.number(d.take_operands(5)[4])

    def combined(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return d.compute("b32", combined, "b32", "b32", "b32", "b32")


@decodes("prmt")
def permute_bytes(d: Decoding) -> Run:
    d.require("b32")
    nibbles = np.array([0, 4, 8, 12], np.uint32)
    first_byte = np.arange(d.threads)[:, None] * 8

    def permuted(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        choices = selector[:, None] >> nibbles
        chosen = (b.astype(np.uint64) << 32 | a).view(np.int8).take(first_byte + (choices & 7))
        return np.where(choices & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]

    return d.compute("b32", permuted, "b32", "b32", "b32")


@decodes("popc", "clz")
def count_bits(d: Decoding) -> Run:
    kind = d.choice("b32", "b64")
    bits = DTYPES[kind].itemsize * 8
    count = int.bit_count if d.name == "popc" else lambda value: bits - value.bit_length()
    return d.compute("u32", lambda a: np.array([count(value) for value in a.tolist()]), kind)
