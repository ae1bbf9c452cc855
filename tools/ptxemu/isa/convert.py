"""cvt: between integers and floating-point formats."""

import numpy as np

from ptxemu.errors import Unsupported
from ptxemu.isa.decoding import DTYPES, INTEGERS, Decoding, Run, decodes
from ptxemu.isa.formats import PACK, ROUNDINGS, UNPACK, Conversion, flushed, rounded, saturated, to_bf16

_SCALARS = ("f32", "f64", "f16", "bf16")
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@decodes("cvt")
def convert(d: Decoding) -> Run:
    result = d.choice(*INTEGERS, *_SCALARS, "f16x2", "bf16x2", "tf32")
    source = d.choice(*INTEGERS, *_SCALARS)
    if result in INTEGERS and source in INTEGERS:
        return d.compute(result, lambda a: a.astype(DTYPES[result]), source)
    if result == "tf32" and source == "f32":
        d.require("rna")
        return d.compute("b32", lambda a: (a + 0x1000) & 0xFFFFE000, "b32")
    if result.endswith("x2"):
        d.require("rn")
        return d.compute(result, lambda high, low: PACK[result](_interleaved(low, high)), source, source)

    steps: list[Conversion] = [UNPACK.get(source, lambda whole: whole.astype(np.float64))]
    if d.option("ftz"):
        steps.append(flushed)
    if to_whole := d.option(*_TO_WHOLE):
        steps.append(_TO_WHOLE[to_whole])
    if result in INTEGERS:
        d.option("sat")  # a conversion to an integer saturates in any case
        steps.append(_clamping(DTYPES[result]))
    else:
        steps += [saturated] if d.option("sat") else []
        steps.append(_narrowing(result, d.option(*ROUNDINGS) or "rn"))

    def converted(values: np.ndarray) -> np.ndarray:
        for step in steps:
            values = step(values)
        return values

    return d.compute(result, converted, source)


def _interleaved(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    both = np.empty(2 * len(low), low.dtype)
    both[::2], both[1::2] = low, high
    return both


def _clamping(dtype: np.dtype) -> Conversion:
    limits = np.iinfo(dtype)

    def clamped(values: np.ndarray) -> np.ndarray:
        wide = np.maximum(np.nan_to_num(values.astype(np.float64)), limits.min)
        return np.where(wide >= limits.max, dtype.type(limits.max), wide.astype(dtype))

    return clamped


def _narrowing(kind: str, rounding: str) -> Conversion:
    if kind != "bf16":
        return lambda values: rounded(values, DTYPES[kind].type, rounding)
    if rounding == "rn":
        return to_bf16
    if rounding == "rz":
        return lambda values: rounded(values, np.float32, "rz").view(np.uint32) >> 16
    raise Unsupported(f".{rounding} for .bf16")
