"""Branches and loops. Where programs disagree, each path runs for all of them, with only its own active."""

import graphlib
import itertools
import re
from collections.abc import Sequence

import numpy as np

from kernelvet.runner.cpu import ttir
from kernelvet.runner.cpu.batch import Batch, Body, Region, Step, Values
from kernelvet.runner.cpu.formats import Array, same, unsigned
from kernelvet.runner.cpu.pointwise import select
from kernelvet.runner.cpu.state import cannot_run
from kernelvet.runner.cpu.ttir import Op

_MAX_POLLS = 2000


def _merge(mask: Array | None, new: list[Array], old: list[Array] | None) -> list[Array]:
    if mask is None or old is None:
        return new
    return [a if a is b else select(mask, a, b) for a, b in zip(new, old)]


def branch(op: Op, regions: list[Region]) -> Step:
    def step(values: Values, batch: Batch) -> None:
        condition, outer = values[op.operands[0]], batch.active
        results = None
        for region, taken in zip(regions, (condition, ~condition)):
            batch.active = outer
            if batch.enter(batch.narrowed(taken)):
                results = _merge(taken, region(values, batch, ()), results)
        batch.active = outer
        values.update(zip(op.results, results or ()))

    return step


def counted_loop(op: Op, body: Region) -> Step:
    read = unsigned if op.keyword == "unsigned" else same

    def step(values: Values, batch: Batch) -> None:
        counter, stop, stride, *carried = (values[name] for name in op.operands)
        outer, before = batch.active, batch.work
        span = read(stop).astype(np.int64) - read(counter).astype(np.int64)
        entered = batch.narrowed(span > 0)
        if (entered & (stride <= 0)).any():
            raise cannot_run("a for loop whose step is not positive")
        trips = -(-span // np.maximum(stride, 1)) * entered
        most = int(trips.max())
        fewest = int(trips.min() if outer is None else np.where(outer, trips, most).min())
        for trip in range(most):
            if trip < fewest:
                carried = body(values, batch, (counter, *carried))
            else:
                batch.active = trips > trip
                carried = _merge(batch.active, body(values, batch, (counter, *carried)), carried)
            counter = counter + stride
            batch.expect((batch.work - before) / (trip + 1) * (most - trip - 1))
        batch.active = outer
        values.update(zip(op.results, carried))

    return step


def while_loop(op: Op, test: Region, body: Region, polls: bool) -> Step:
    """`polls` says that the loop may be waiting for another program to write."""

    def step(values: Values, batch: Batch) -> None:
        outer, carried = batch.active, [values[name] for name in op.operands]
        results = None
        batch.open_whiles += 1
        for trip in itertools.count():
            condition, *passed = test(values, batch, carried)
            results = _merge(batch.active, passed, results)
            if not batch.enter(batch.narrowed(condition)):
                break
            carried = body(values, batch, passed)
            if polls and trip > _MAX_POLLS and batch.programs.stop < np.prod(batch.grid):
                raise cannot_run("a program that waits for a later one")
        batch.open_whiles -= 1
        batch.active = outer
        values.update(zip(op.results, results or ()))
        batch.expect(0)

    return step


def graph(blocks: dict[str, Body]) -> Region:
    """A region of several blocks, as early returns make. The first is its entry."""
    edges = {
        label: [(to, ttir.values(given)) for to, given in re.findall(r"(\^\w+)(\([^)]*\))?", body.exit.text)]
        for label, body in blocks.items()
    }
    successors = {label: [to for to, _ in out] for label, out in edges.items()}
    order = list(graphlib.TopologicalSorter(successors).static_order())[::-1]
    everyone = np.ones(1, np.bool_)

    def run(values: Values, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        outer, results = batch.active, None
        waiting = {next(iter(blocks)): (batch.narrowed(everyone), list(arguments))}
        for label in order:
            if label not in waiting:
                continue
            mask, given = waiting.pop(label)
            batch.enter(mask)
            leaving = blocks[label](values, batch, given)
            if not edges[label]:
                results = _merge(mask, leaving, results)
                continue
            masks = [mask & leaving[0], mask & ~leaving[0]] if len(edges[label]) == 2 else [mask]
            for (to, names), taken in zip(edges[label], masks):
                if taken.any():
                    earlier, theirs = waiting.get(to, (taken, None))
                    waiting[to] = taken | earlier, _merge(taken, [values[name] for name in names], theirs)
        batch.active = outer
        return results or []

    return run
