"""Number formats: how each is held, rounded and laid out in memory.

Floats narrower than 32 bits are held as the float32 of the same value, integers as signed, and i1 as bool.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelvet.runner.cpu.state import cannot_run

Array = np.ndarray[Any, Any]
Unary = Callable[[Array], Array]


def same(x: Array) -> Array:
    return x


def unsigned(x: Array) -> Array:
    return x.view(_UNSIGNED[x.itemsize])


_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(frozen=True)
class Format:
    held: type
    stored: type
    round: Unary = same  # to nearest even, from float32
    encode: Unary = same  # held to stored, exactly
    decode: Unary = same
    mantissa: int = 0
    min_exponent: int = 0
    largest: float = 0.0

    @property
    def narrow(self) -> bool:
        return self.round is not same

    @property
    def size(self) -> int:
        return np.dtype(self.stored).itemsize

    def convert(self, x: Array) -> Array:
        return self.round(x.astype(self.held, copy=False))

    def truncate(self, x: Array) -> Array:
        """Rounds toward zero."""
        cut = _quantise(x, self.mantissa, self.min_exponent, np.trunc).clip(-self.largest, self.largest)
        return self.convert(np.where(np.isinf(x), x, cut))


def _quantise(x: Array, mantissa: int, min_exponent: int, to_integer: Unary) -> Array:
    step = np.maximum(np.frexp(x)[1] - 1, min_exponent) - mantissa
    return np.ldexp(to_integer(np.ldexp(x, -step)), step)


def _round_bf16(x: Array) -> Array:
    bits = x.view(np.uint32)
    out = bits >> 16
    out &= 1
    out += 0x7FFF
    out += bits
    out &= 0xFFFF0000
    nan = np.isnan(x)
    if nan.any():  # the carry can run a NaN's payload into its sign
        out[nan] = 0x7FFF0000
    return out.view(np.float32)


def _fp8(mantissa: int, min_exponent: int, largest: float, table: Array) -> Format:
    finite = table[:128][~np.isnan(table[:128])]

    def rounded(x: Array) -> Array:
        # The hardware's only conversion to fp8 is cvt.rn.satfinite.
        return _quantise(x.clip(-largest, largest), mantissa, min_exponent, np.rint)

    def encode(x: Array) -> Array:
        code = np.where(np.isnan(x), 0x7F, np.searchsorted(finite, np.abs(x)))
        return (code | np.signbit(x) * 0x80).astype(np.uint8)

    return Format(np.float32, np.uint8, rounded, encode, table.take, mantissa, min_exponent, largest)


def _e4m3_values() -> Array:
    code = np.arange(128)
    exponent, fraction = code >> 3, code & 7
    half = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    half[-1] = np.nan
    return np.concatenate([half, -half]).astype(np.float32)


def _e5m2_values() -> Array:
    with np.errstate(invalid="ignore"):
        return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)


_FORMATS = {
    "i1": Format(np.bool_, np.int8, encode=lambda x: x.view(np.int8), decode=lambda x: x != 0),
    "i8": Format(np.int8, np.int8),
    "i16": Format(np.int16, np.int16),
    "i32": Format(np.int32, np.int32),
    "i64": Format(np.int64, np.int64),
    "f64": Format(np.float64, np.float64),
    "f32": Format(np.float32, np.float32, mantissa=23, min_exponent=-126, largest=float(np.finfo(np.float32).max)),
    "f16": Format(
        np.float32,
        np.float16,
        round=lambda x: x.astype(np.float16).astype(np.float32),
        encode=lambda x: x.astype(np.float16),
        decode=lambda x: x.astype(np.float32),
        mantissa=10,
        min_exponent=-14,
        largest=65504.0,
    ),
    "bf16": Format(
        np.float32,
        np.uint16,
        round=_round_bf16,
        encode=lambda x: (x.view(np.uint32) >> 16).astype(np.uint16),
        decode=lambda x: np.left_shift(x, 16, dtype=np.uint32).view(np.float32),
        mantissa=7,
        min_exponent=-126,
        largest=2.0**128 - 2.0**120,
    ),
    "f8E4M3FN": _fp8(3, -6, 448.0, _e4m3_values()),
    "f8E5M2": _fp8(2, -14, 57344.0, _e5m2_values()),
}


def format_of(element: str) -> Format:
    if element not in _FORMATS:
        raise cannot_run(f"values of type {element}")
    return _FORMATS[element]


def to_integer(x: Array, held: type, signed: bool) -> Array:
    """PTX's cvt.rzi, which saturates."""
    size = np.dtype(held).itemsize
    # No register is 8 bits wide: such a value saturates at 16 bits and then wraps.
    limits = np.iinfo(f"{'i' if signed else 'u'}{max(size, 2)}")
    low, high = x <= float(limits.min), x >= float(limits.max)
    out = x.astype(limits.dtype)
    out[low], out[high] = limits.min, limits.max
    top_bit = limits.min if signed else limits.max // 2 + 1
    out[np.isnan(x)] = top_bit if size == 8 or x.dtype == np.float64 else 0
    return out.astype(held, copy=False)
