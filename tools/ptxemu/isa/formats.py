"""Floating-point formats: between a register's bits and the numbers that numpy computes with."""

from collections.abc import Callable

import numpy as np

Conversion = Callable[[np.ndarray], np.ndarray]
ROUNDINGS = ("rn", "rz", "rm", "rp")
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(values: np.ndarray) -> np.ndarray:
    """Rounds to nearest, ties to even."""
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    nearest = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    nearest[values != values] = 0x7FFF
    return nearest


def rounded(exact: np.ndarray, dtype: type, rounding: str) -> np.ndarray:
    nearest: np.ndarray = exact.astype(dtype)
    if rounding == "rn":
        return nearest
    passed, toward = {
        "rz": (np.abs(nearest) > np.abs(exact), 0.0),
        "rm": (nearest > exact, -np.inf),
        "rp": (nearest < exact, np.inf),
    }[rounding]
    return np.where(passed, np.nextafter(nearest, dtype(toward)), nearest)


def flushed(values: np.ndarray) -> np.ndarray:
    """.ftz: a subnormal float32 becomes a zero of its sign."""
    return values * (np.abs(values) >= _SMALLEST_NORMAL)


def saturated(values: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(values, 0), 1)


# A packed pair unpacks to an array twice as long, with each thread's two numbers side by side.
UNPACK: dict[str, Conversion] = {
    "f32": lambda values: values,
    "f64": lambda values: values,
    "f32x2": lambda bits: bits.view(np.float32),
    "f16": lambda values: values.astype(np.float32),
    "f16x2": lambda bits: bits.view(np.float16).astype(np.float32),
    "bf16": from_bf16,
    "bf16x2": lambda bits: from_bf16(bits.view(np.uint16)),
}
PACK: dict[str, Conversion] = {
    "f32": lambda values: values,
    "f64": lambda values: values,
    "f32x2": lambda values: values.astype(np.float32, copy=False).view(np.uint64),
    "f16": lambda values: values.astype(np.float16),
    "f16x2": lambda values: values.astype(np.float16).view(np.uint32),
    "bf16": to_bf16,
    "bf16x2": lambda values: to_bf16(values).view(np.uint32),
}


def matrix_elements(data: np.ndarray, kind: str) -> np.ndarray:
    """The numbers that a tensor core sees in an array's bytes. It ignores the low 13 bits of a tf32."""
    if kind == "tf32":
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return UNPACK[f"{kind}x2"](data)
