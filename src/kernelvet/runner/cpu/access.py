"""Loads, stores, atomics and pointer casts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelvet.runner.cpu.batch import OP_COST, Batch, Step, Values
from kernelvet.runner.cpu.formats import Array, Format, format_of, unsigned
from kernelvet.runner.cpu.state import cannot_run
from kernelvet.runner.cpu.tiles import spread
from kernelvet.runner.cpu.ttir import Op

_UPDATES: dict[str, Any] = {
    "add": np.add,
    "fadd": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "umax": lambda old, new: np.maximum(unsigned(old), unsigned(new)).view(old.dtype),
    "umin": lambda old, new: np.minimum(unsigned(old), unsigned(new)).view(old.dtype),
    "exch": lambda old, new: new,
}


def _pointee(op: Op) -> Format:
    if "ptr<tensor" in op.text or "ptr<!tt.ptr" in op.text:
        raise cannot_run(f"{op.name} through a pointer to a tile or to a pointer")
    return format_of(op.types[0].element)


def _mask(values: Values, name: str | None) -> Array | None:
    if name is None:
        return None
    mask = values[name]
    return None if np.count_nonzero(mask) == mask.size else mask


def load(op: Op) -> Step:
    form, result, source = _pointee(op), op.results[0], op.operands[0]
    masked, other = [*op.operands, None, None][1:3]
    zero: Array = np.zeros(1, form.held)
    cost = 2.5 + 2 * form.narrow

    def step(values: Values, batch: Batch) -> None:
        pointer, mask = values[source], _mask(values, masked)
        out = form.decode(batch.memory.load(pointer, batch.live(mask, pointer.ndim), form.stored))
        if mask is not None:
            out = np.where(mask, out, zero if other is None else values[other])
        values[result] = out
        batch.work += 5 * OP_COST + out.size * cost

    return step


def store(op: Op) -> Step:
    form, (target, source), masked = _pointee(op), op.operands[:2], [*op.operands, None][2]

    def step(values: Values, batch: Batch) -> None:
        pointer = values[target]
        live = batch.live(_mask(values, masked), pointer.ndim)
        batch.work += 10 * OP_COST + 4 * batch.memory.store(pointer, form.encode(values[source]), live)

    return step


def _turns(index: Array) -> list[Array]:
    """Splits lanes into turns in which no address repeats, keeping the order of the lanes that share an address."""
    position = np.arange(len(index))
    if len(index) <= 1:
        return [position]
    order = np.argsort(index, kind="stable")
    first = np.diff(index[order], prepend=-1) != 0
    turn = position - np.maximum.accumulate(position * first)
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def atomic(op: Op, result_used: bool) -> Step:
    form, tile, swap = _pointee(op), op.types[0].shape, op.name == "tt.atomic_cas"
    names, masked = (op.operands, None) if swap else (op.operands[:2], [*op.operands, None][2])

    def compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
        return np.where(unsigned(old) == unsigned(expected), new, old)

    update: Any = compare_and_swap if swap else _UPDATES[op.keyword]
    at_once = isinstance(update, np.ufunc) and not result_used and not form.narrow

    def step(values: Values, batch: Batch) -> None:
        # Programs and lanes that agree on their operands still act once each.
        shape = (len(batch.programs), *tile)
        live = batch.live(_mask(values, masked), len(shape))
        chosen = ... if live is None else spread(live, shape)
        pointer, *operands = (spread(values[name], shape)[chosen].ravel() for name in names)
        old = form.decode(batch.memory.unreadable(len(pointer), form.stored))
        batch.work += 20 * OP_COST + len(pointer) * (10 if at_once else 80)
        for view, index, lanes in batch.memory.resolve(pointer, form.stored, write=True):
            given = [operand[lanes] for operand in operands]
            if at_once:
                update.at(view, index, given[0])
                continue
            seen, turns = np.empty(len(index), old.dtype), _turns(index)
            batch.work += 4 * OP_COST * len(turns)
            batch.expect(0)
            for turn in turns:
                seen[turn] = before = form.decode(view[index[turn]])
                view[index[turn]] = form.encode(form.round(update(before, *(each[turn] for each in given))))
            old[lanes] = seen
        out: Array = np.zeros(shape, form.held)
        out[chosen] = old.reshape(shape) if live is None else old
        values[op.results[0]] = out

    return step


def cast(op: Op) -> Step:
    size, new_size = format_of(op.types[0].element).size, format_of(op.types[-1].element).size
    casts: dict[str, Callable[[Batch, Array], Array]] = {
        "tt.ptr_to_int": lambda batch, x: batch.memory.to_address(x, size),
        "tt.int_to_ptr": lambda batch, x: batch.memory.from_address(x, new_size),
        "tt.bitcast": lambda batch, x: x if size == new_size else batch.memory.recast(x, size, new_size),
    }
    convert, cost = casts[op.name], 0 if op.name == "tt.bitcast" and size == new_size else 10

    def step(values: Values, batch: Batch) -> None:
        values[op.results[0]] = out = convert(batch, values[op.operands[0]])
        batch.work += cost * out.size

    return step
