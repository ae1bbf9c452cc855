"""The functions of NVIDIA's libdevice, and the PTX instructions that stand for some of them."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kernelvet.runner.cpu.formats import Array, format_of, same, to_integer, unsigned
from kernelvet.runner.cpu.state import cannot_run

Function = Callable[..., Array]


def _torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Function:
    return lambda x: function(torch.from_numpy(x.copy())).numpy()


def _wide(function: Function) -> Function:
    """Evaluates in float64, for a formula whose steps would each round."""
    return lambda *xs: function(*(x.astype(np.float64) for x in xs)).astype(xs[0].dtype)


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _gamma(x: Array) -> Array:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1.0, np.where(x == 0, np.copysign(1, x), 1.0))
    return np.where((x < 0) & (x == np.floor(x)), np.nan, sign * np.exp(_torch(torch.lgamma)(x)))


def _sinpi(x: Array) -> Array:
    nearest = np.rint(x)
    return np.sin(math.pi * (x - nearest)) * (1 - 2 * (nearest % 2))


def flush(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(0, x), x)


def multiply_high(a: Array, b: Array) -> Array:
    """The upper half of the unsigned product."""
    x, y = unsigned(a).astype(np.uint64), unsigned(b).astype(np.uint64)
    if a.itemsize < 8:
        return (x * y >> 8 * a.itemsize).astype(a.dtype)
    low = 0xFFFFFFFF
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    return ((x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)).view(np.int64)


def _leading_zeros(x: Array) -> Array:
    bits = unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> shift
    return np.bitwise_count(~bits)


_NUMPY = "cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmax fmin fmod hypot ldexp log log10 log1p log2"
_NUMPY += " nextafter rint sin sinh sqrt tan tanh trunc acos acosh asin asinh atan atan2 atanh isnan isinf signbit"
FLOAT: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPY.split()},
    **{name: _torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    "cospi": _wide(lambda x: _sinpi(0.5 - np.fmod(x, 2))),
    "cyl_bessel_i0": _torch(torch.special.i0),
    "cyl_bessel_i1": _torch(torch.special.i1),
    "erfcinv": _wide(lambda x: _torch(torch.special.ndtri)(x / 2) / -math.sqrt(2)),
    "exp10": _wide(lambda x: 10.0**x),
    "fdim": lambda a, b: np.where(a <= b, 0, a - b),
    "fdivide": np.divide,
    "finite": np.isfinite,
    "fma": _wide(lambda a, b, c: a * b + c),
    "isfinite": np.isfinite,
    "lgamma": _wide(_torch(torch.lgamma)),
    "llrint": lambda x: to_integer(np.rint(x), np.int64, True),
    "llround": lambda x: to_integer(_round_away(x), np.int64, True),
    "nearbyint": np.rint,
    "normcdf": _wide(lambda x: _torch(torch.erfc)(x / -math.sqrt(2)) / 2),
    "normcdfinv": _wide(_torch(torch.special.ndtri)),
    # numpy takes a square root for a lone exponent of 0.5, which differs from pow at -inf.
    "pow": lambda a, b: np.where(np.isneginf(a) & (b == 0.5), np.inf, np.power(a, b)),
    "powi": _wide(np.power),
    "rcbrt": _wide(lambda x: 1 / np.cbrt(x)),
    "rhypot": _wide(lambda a, b: 1 / np.hypot(a, b)),
    "round": _round_away,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "sinpi": _wide(_sinpi),
    "tgamma": _wide(_gamma),
}
_NEAREST: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": _wide(FLOAT["rsqrt"]),
}
_EXACT: dict[str, Function] = {
    **{f"{prefix}{name}_rn": function for name, function in _NEAREST.items() for prefix in "fd"},
    **dict.fromkeys(("fma_rn", "fmaf_rn"), FLOAT["fma"]),
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("clz", "clzll"), _leading_zeros),
    **dict.fromkeys(("popc", "popcll"), lambda x: np.bitwise_count(unsigned(x))),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: np.bitwise_count(unsigned(x ^ (x - 1))) * (x != 0)),
    **dict.fromkeys(("umulhi", "umul64hi"), multiply_high),
    **dict.fromkeys(("mulhi", "mul64hi"), lambda a, b: multiply_high(a, b) - (a < 0) * b - (b < 0) * a),
    **dict.fromkeys(("double2float_rn", "int2float_rn", "int2double_rn", "ll2float_rn", "ll2double_rn"), same),
    **dict.fromkeys(("uint2float_rn", "uint2double_rn", "ull2float_rn", "ull2double_rn"), unsigned),
}
_DIRECTION: dict[str, Function] = {"n": np.rint, "z": np.trunc, "d": np.floor, "u": np.ceil}
PTX: dict[str, Function] = {
    **_NEAREST,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}


def lookup(symbol: str, result: str) -> Function:
    held: Any = format_of(result).held
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if "_as_" in name:
        return lambda x: x.view(held)
    if found := re.fullmatch(r"(?:float|double)2(u?)(?:int|ll)_r([nzdu])", name):
        whole, signed = _DIRECTION[found[2]], not found[1]
        return lambda x: to_integer(whole(x), held, signed)
    function = _EXACT.get(name) or FLOAT.get(name) or (FLOAT.get(name[:-1]) if name[-1] in "fd" else None)
    if function is None or not symbol.startswith("__nv_"):
        raise cannot_run(symbol)
    return lambda *xs: function(*xs).astype(held, copy=False)
