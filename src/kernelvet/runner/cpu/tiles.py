"""Operations that move lanes about, and the matrix product.

A value has the shape (programs, *tile), except that any axis along which it is constant may have length 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelvet.runner.cpu.formats import Array, Unary, format_of, same, unsigned
from kernelvet.runner.cpu.pointwise import Priced
from kernelvet.runner.cpu.state import cannot_run
from kernelvet.runner.cpu.ttir import Op


def spread(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else np.broadcast_to(x, shape)


def whole(tile: tuple[int, ...], *xs: Array) -> list[Array]:
    """Gives the values one shape, with every axis of the tile at its full length."""
    shape = (max(len(x) for x in xs), *tile)
    return [spread(x, shape) for x in xs]


def _index(index: tuple[Any, ...]) -> Priced:
    return (lambda x: x[index]), 0


def _reshape(op: Op) -> Priced:
    source, target = op.types[0].shape, op.types[-1].shape

    def reshape(x: Array) -> Array:
        if x.size == len(x):
            return x.reshape(len(x), *(1 for _ in target))
        return spread(x, (len(x), *source)).reshape(len(x), *target)

    return reshape, 0.3


def _transpose(op: Op) -> Priced:
    order = (0, *(int(axis) + 1 for axis in op.attribute("order").split(",")))
    return (lambda x: x.transpose(order)), 0


def _concatenate(op: Op) -> Priced:
    tile = op.types[0].shape
    return (lambda a, b: np.concatenate(whole(tile, a, b), axis=1)), 0.5


def _gather(op: Op) -> Priced:
    axis, tile = int(op.attribute("axis")) + 1, op.types[0].shape

    def gather(source: Array, index: Array) -> Array:
        # An index out of range reads an unspecified lane on a GPU, and does not fault.
        return np.take_along_axis(whole(tile, source)[0], index.astype(np.intp) % tile[axis - 1], axis)

    return gather, 8


def _histogram(op: Op) -> Priced:
    tile, bins = op.types[0].shape, op.types[-1].lanes

    def histogram(*operands: Array) -> Array:
        x, *mask = whole(tile, *operands)
        counted = unsigned(x) < bins
        if mask:
            counted &= mask[0]
        slots = (x + bins * np.arange(len(x))[:, None])[counted]
        return np.bincount(slots, minlength=len(x) * bins).reshape(len(x), bins).astype(np.int32)

    return histogram, 1 + 5 * op.types[0].lanes / bins


def _tf32(x: Array) -> Array:
    return (x.view(np.uint32) & 0xFFFFE000).view(np.float32)


def _two_bf16(x: Array) -> Array:
    rounded = format_of("bf16").round
    high = rounded(x)
    return np.where(np.isfinite(high), high + rounded(x - high), high)


_OPERAND: dict[str, Unary] = {"tf32": _tf32, "bf16x3": _two_bf16, "ieee": same, "tf32x3": same, "bf16x6": same}


def _dot(op: Op) -> Priced:
    left, right, result = op.types[0], op.types[1], format_of(op.types[-1].element)
    precision = op.attribute("inputPrecision", "ieee") if left.element == "f32" else "ieee"
    if precision not in _OPERAND:
        raise cannot_run(f"tt.dot with {precision}")
    prepare, integer = _OPERAND[precision], left.element[0] == "i"

    def dot(a: Array, b: Array, accumulator: Array) -> Array:
        a, b = _dense(prepare(a), left.shape), _dense(prepare(b), right.shape)
        if integer:  # exact in float64, for which numpy has BLAS
            return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(result.held) + accumulator
        return result.round(a @ b + accumulator)

    return dot, 1 + left.shape[-1] / 24


def _dense(x: Array, tile: tuple[int, ...]) -> Array:
    return np.ascontiguousarray(spread(x, (len(x), *tile)))


BUILDERS: dict[str, Callable[[Op], Priced]] = {
    "tt.splat": lambda op: _index((slice(None), *(None for _ in op.types[-1].shape))),
    "tt.unsplat": lambda op: ((lambda x: x.reshape(len(x))), 0),
    "tt.expand_dims": lambda op: _index((slice(None),) * (int(op.attribute("axis")) + 1) + (None,)),
    "tt.broadcast": lambda op: (same, 0),
    "tt.reshape": _reshape,
    "tt.trans": _transpose,
    "tt.join": lambda op: ((lambda a, b: np.stack(np.broadcast_arrays(a, b), axis=-1)), 1),
    "tt.cat": _concatenate,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.dot": _dot,
}
