"""Floating-point arithmetic. The hardware's approximate functions are computed to full precision."""

from collections.abc import Callable

import numpy as np

from ptxemu.errors import Unsupported
from ptxemu.isa.decoding import FLOAT_DECODERS, FLOATS, Decoding, Run, decodes
from ptxemu.isa.formats import PACK, ROUNDINGS, UNPACK, flushed, rounded, saturated

Function = Callable[..., np.ndarray]


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The product of two float32s is exact in float64."""
    return np.multiply(a, b, dtype=np.float64) + c


_ROUNDED: dict[str, tuple[Function, int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "fma": (_fused, 3),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
}
_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}


def _elementwise(d: Decoding, kind: str, function: Function, arity: int) -> Run:
    """Adds what all these instructions share: .ftz, .sat and the formats."""
    steps_in, steps_out = [], []
    if kind not in ("f32", "f64"):
        steps_in.append(UNPACK[kind])
        steps_out.append(PACK[kind])
    if not kind.startswith("f16") and d.option("ftz"):
        steps_in.append(flushed)
        steps_out.insert(0, flushed)
    if d.option("sat"):
        steps_out.insert(0, saturated)

    def converted(*sources: np.ndarray) -> np.ndarray:
        for step in steps_in:
            sources = tuple(map(step, sources))
        result = function(*sources)
        for step in steps_out:
            result = step(result)
        return result

    return d.compute(kind, converted if steps_out else function, *[kind] * arity)


@decodes(*_ROUNDED, table=FLOAT_DECODERS)
def arithmetic(d: Decoding) -> Run:
    function, arity = _ROUNDED[d.name]
    kind = d.choice(*FLOATS)
    rounding = d.option(*ROUNDINGS, *(("approx", "full") if d.name in ("div", "rcp", "sqrt") else ()))
    if rounding not in ("rz", "rm", "rp"):
        return _elementwise(d, kind, function, arity)
    if not kind.startswith("f32"):
        raise Unsupported(f".{rounding} for .{kind}")

    def directed(*sources: np.ndarray) -> np.ndarray:
        return rounded(function(*(source.astype(np.float64) for source in sources)), np.float32, rounding)

    return _elementwise(d, kind, directed, arity)


@decodes(*_APPROXIMATE, table=FLOAT_DECODERS)
def approximate(d: Decoding) -> Run:
    d.require("approx")
    function = _APPROXIMATE[d.name]
    return _elementwise(d, d.choice(*FLOATS), lambda a: function(a.astype(np.float64)), 1)


@decodes("neg", "abs", table=FLOAT_DECODERS)
def sign(d: Decoding) -> Run:
    return _elementwise(d, d.choice(*FLOATS), np.negative if d.name == "neg" else np.abs, 1)


@decodes("copysign", table=FLOAT_DECODERS)
def copy_sign(d: Decoding) -> Run:
    kind = d.choice("f32", "f64")
    return d.compute(kind, lambda sign, magnitude: np.copysign(magnitude, sign), kind, kind)


@decodes("min", "max", table=FLOAT_DECODERS)
def extreme(d: Decoding) -> Run:
    keeps_nan, drops_nan = (np.minimum, np.fmin) if d.name == "min" else (np.maximum, np.fmax)
    pick = keeps_nan if d.option("NaN") else drops_nan
    arity = len(d.take_operands(3, 4)) - 1
    return _elementwise(d, d.choice(*FLOATS), pick if arity == 2 else lambda a, b, c: pick(pick(a, b), c), arity)
