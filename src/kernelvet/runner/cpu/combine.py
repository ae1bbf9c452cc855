"""Reductions, scans and maps: operations whose region is a function of scalars."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelvet.runner.cpu.batch import OP_COST, Batch, Region, Step, Values
from kernelvet.runner.cpu.formats import Array, format_of
from kernelvet.runner.cpu.state import cannot_run
from kernelvet.runner.cpu.tiles import spread, whole
from kernelvet.runner.cpu.ttir import Op

_PLAIN: dict[str, Any] = {
    "arith.addf": np.add,
    "arith.addi": np.add,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}


def _plain(op: Op) -> Any:
    """The ufunc that does all that the region does, if there is one."""
    block, element = op.regions[0][0], op.types[0].element
    if len(op.operands) != 1 or len(block.ops) != 2 or element == "i1":
        return None
    only, leave = block.ops
    if sorted(only.operands) != sorted(block.arguments) or leave.operands != only.results:
        return None
    return None if only.name == "arith.addf" and format_of(element).narrow else _PLAIN.get(only.name)


def _apply(region: Region, values: Values, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
    """Runs the region with every lane as a program of its own, so that it may branch."""
    shape, size, outer = arguments[0].shape, arguments[0].size, batch.active
    batch.active = None
    results = region(values, batch, [argument.ravel() for argument in arguments])
    batch.active = outer
    batch.work += len(arguments) * (size + OP_COST)
    return [spread(result, (size,)).reshape(shape) for result in results]


def _along(axis: int, part: slice | int, xs: Sequence[Array]) -> list[Array]:
    index = (slice(None),) * axis + (part,)
    return [x[index] for x in xs]


def reduce(op: Op, region: Region) -> Step:
    axis, tile, plain = int(op.attribute("axis")) + 1, op.types[0].shape, _plain(op)

    def step(values: Values, batch: Batch) -> None:
        xs = whole(tile, *(values[name] for name in op.operands))
        if plain is not None:
            values[op.results[0]] = out = plain.reduce(xs[0], axis, dtype=xs[0].dtype)
            batch.work += 2 * OP_COST + 0.7 * xs[0].size + 10 * out.size
            return
        while xs[0].shape[axis] > 1:
            pairs = _along(axis, slice(0, None, 2), xs) + _along(axis, slice(1, None, 2), xs)
            xs = _apply(region, values, batch, pairs)
        values.update(zip(op.results, _along(axis, 0, xs)))

    return step


def scan(op: Op, region: Region) -> Step:
    axis, tile, plain = int(op.attribute("axis")) + 1, op.types[0].shape, _plain(op)
    direction = slice(None, None, -1 if op.attribute("reverse") == "true" else 1)
    # A running float32 sum would gather more error than the tree that a GPU uses.
    wide = np.float64 if plain is np.add and op.types[0].element == "f32" else None

    def step(values: Values, batch: Batch) -> None:
        xs = _along(axis, direction, whole(tile, *(values[name] for name in op.operands)))
        if plain is not None:
            xs = [plain.accumulate(xs[0], axis, dtype=wide).astype(xs[0].dtype, copy=False)]
            batch.work += 2 * OP_COST + 4 * xs[0].size
        else:
            for level in range(tile[axis - 1].bit_length() - 1):
                gap = 1 << level
                pairs = _along(axis, slice(None, -gap), xs) + _along(axis, slice(gap, None), xs)
                parts = zip(_along(axis, slice(gap), xs), _apply(region, values, batch, pairs))
                xs = [np.concatenate(part, axis) for part in parts]
        values.update(zip(op.results, _along(axis, direction, xs)))

    return step


def elementwise(op: Op, region: Region) -> Step:
    if op.attribute("pack") != "1":
        raise cannot_run("a packed tt.map_elementwise")

    def step(values: Values, batch: Batch) -> None:
        xs = np.broadcast_arrays(*(values[name] for name in op.operands))
        values.update(zip(op.results, _apply(region, values, batch, xs)))

    return step
