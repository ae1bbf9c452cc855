"""Turns a parsed module into closures, so that running an operation decides nothing anew."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from kernelvet.runner.cpu import access, combine, control, pointwise, tiles, ttir
from kernelvet.runner.cpu.batch import Batch, Body, Region, Step, Values
from kernelvet.runner.cpu.formats import Array
from kernelvet.runner.cpu.state import cannot_run
from kernelvet.runner.cpu.ttir import Block, Op
from kernelvet.runner.signals import DeviceFault

_PURE = pointwise.BUILDERS | tiles.BUILDERS
_IGNORED = {"tt.print", "llvm.intr.assume", "gpu.barrier", "ttg.barrier", "ttg.local_barrier"}
_EXITS = {"tt.return", "scf.yield", "scf.condition", "cf.br", "cf.cond_br"}
_EXITS |= {f"tt.{name}.return" for name in ("reduce", "scan", "map_elementwise")}
_ATOMICS = {"tt.atomic_rmw", "tt.atomic_cas"}
_COMBINERS = {"tt.reduce": combine.reduce, "tt.scan": combine.scan, "tt.map_elementwise": combine.elementwise}
_PER_PROGRAM = _ATOMICS | {"tt.load", "tt.store", "tt.get_program_id", "tt.assert"}


class Module:
    """A kernel and the functions that it calls."""

    def __init__(self, text: str) -> None:
        self._source = {ttir.symbol(op): op for op in ttir.parse(text)}
        self._functions: dict[str, Function] = {}
        name, kernel = next((name, op) for name, op in self._source.items() if op.keyword == "public")
        self.parameters = kernel.types
        self.entry = self.function(name)
        ops = list(self.reach(kernel))
        self.lanes = max((kind.lanes for op in ops for kind in op.types), default=1)
        self.polls = any(op.name == "scf.while" and self.waits(op) for op in ops)

    def function(self, name: str) -> "Function":
        if name not in self._functions:
            self._functions[name] = Function(self, self._source[name])
        return self._functions[name]

    def reach(self, root: Op) -> Iterator[Op]:
        for op in root.walk():
            yield op
            if op.name == "tt.call":
                yield from self.reach(self._source[ttir.symbol(op)])

    def waits(self, loop: Op) -> bool:
        """Whether a loop reads what another program may be about to write."""
        used = {name for op in self.reach(loop) for name in op.operands}
        return any(
            (op.name in _ATOMICS and op.results[0] in used)
            or (op.name == "tt.load" and ("isVolatile = true" in op.text or "= cv" in op.text))
            for op in self.reach(loop)
        )


class Function:
    def __init__(self, module: Module, source: Op) -> None:
        self._module = module
        self._uses = _uses(source.regions[0])
        self._constants: Values = {}
        self._run = self._region(source.regions[0], outermost=True)

    def __call__(self, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        return self._run(dict(self._constants), batch, arguments)

    def _region(self, blocks: list[Block], outermost: bool = False) -> Region:
        if len(blocks) == 1:
            return self._block(blocks[0], set(), outermost)
        return control.graph(
            {
                block.label: self._block(block, _uses([b for b in blocks if b is not block]), outermost)
                for block in blocks
            }
        )

    def _block(self, block: Block, escaping: set[str], outermost: bool) -> Body:
        ops, leave = block.ops, Op("scf.yield", "", [], [], [])
        if ops and ops[-1].name in _EXITS:  # a yield of nothing is not printed
            *ops, leave = ops
        steps: list[tuple[Step, list[str]]] = []
        last_use: dict[str, int] = {}
        for op in ops:
            if op.name in _IGNORED:
                continue
            value = pointwise.constant(op)
            # Sibling regions reuse names, so only the function's own are safe to set once.
            if value is not None and outermost:
                self._constants[op.results[0]] = value
                continue
            for name in (name for inner in op.walk() for name in inner.operands if name in last_use):
                last_use[name] = len(steps)
            last_use.update(dict.fromkeys(op.results, len(steps)))
            steps.append((self._step(op) if value is None else _set(op.results[0], value), []))
        for name, index in last_use.items():
            if name not in escaping and name not in leave.operands:
                steps[index][1].append(name)
        return Body(block.arguments, steps, leave)

    def _step(self, op: Op) -> Step:
        name = op.name
        if name in ("tt.ptr_to_int", "tt.int_to_ptr") or (name == "tt.bitcast" and op.types[0].pointer):
            return access.cast(op)
        if name in _PURE:
            return _pure(op, *_PURE[name](op))
        if name in _ATOMICS:
            return access.atomic(op, op.results[0] in self._uses)
        if name in _SIMPLE:
            return _SIMPLE[name](op)
        if name == "tt.call":
            return _call(op, self._module.function(ttir.symbol(op)))
        regions = [self._region(region) for region in op.regions]
        if name in _COMBINERS:
            self._require_closed(op)
            return _COMBINERS[name](op, regions[0])
        if name == "scf.if":
            return control.branch(op, regions)
        if name == "scf.for":
            return control.counted_loop(op, regions[0])
        if name == "scf.while":
            return control.while_loop(op, regions[0], regions[1], self._module.waits(op))
        raise cannot_run(name)

    def _require_closed(self, op: Op) -> None:
        """A combining region runs with lanes in the place of programs, so it can use nothing of a program's."""
        inside = list(op.walk())[1:]
        defined = {name for inner in inside for name in inner.results}
        for inner in op.walk():
            defined.update(name for region in inner.regions for block in region for name in block.arguments)
        captured = _uses(op.regions[0]) - defined - set(self._constants)
        if captured or any(inner.name in _PER_PROGRAM for inner in self._module.reach(op)):
            raise cannot_run(f"{op.name} whose function depends on more than its arguments")


def _uses(blocks: list[Block]) -> set[str]:
    return {name for block in blocks for op in block.ops for inner in op.walk() for name in inner.operands}


def _pure(op: Op, function: pointwise.Function, cost: float) -> Step:
    (result,), names = op.results, op.operands
    first, last = names[0], names[-1]

    def unary(values: Values, batch: Batch) -> None:
        values[result] = out = function(values[first])
        batch.work += cost * out.size

    def binary(values: Values, batch: Batch) -> None:
        values[result] = out = function(values[first], values[last])
        batch.work += cost * out.size

    def general(values: Values, batch: Batch) -> None:
        values[result] = out = function(*[values[name] for name in names])
        batch.work += cost * out.size

    return {1: unary, 2: binary}.get(len(names), general)


def _set(name: str, value: Array) -> Step:
    def step(values: Values, batch: Batch) -> None:
        values[name] = value

    return step


def _call(op: Op, function: Function) -> Step:
    def step(values: Values, batch: Batch) -> None:
        values.update(zip(op.results, function(batch, [values[name] for name in op.operands])))

    return step


def _program_id(op: Op) -> Step:
    axis = "xyz".index(op.keyword)

    def step(values: Values, batch: Batch) -> None:
        ids = np.arange(batch.programs.start, batch.programs.stop) // math.prod(batch.grid[:axis]) % batch.grid[axis]
        values[op.results[0]] = (ids if (ids != ids[0]).any() else ids[:1]).astype(np.int32)

    return step


def _program_count(op: Op) -> Step:
    axis = "xyz".index(op.keyword)

    def step(values: Values, batch: Batch) -> None:
        values[op.results[0]] = np.array([batch.grid[axis]], np.int32)

    return step


def _split(op: Op) -> Step:
    def step(values: Values, batch: Batch) -> None:
        pair = values[op.operands[0]]
        values.update(zip(op.results, (pair[..., 0], pair[..., -1])))

    return step


def _assertion(op: Op) -> Step:
    message = op.text.split('"')[1]

    def step(values: Values, batch: Batch) -> None:
        failed = ~values[op.operands[0]]
        if np.any(batch.live(failed, failed.ndim)):
            raise DeviceFault(f"CUDA error: device-side assert triggered: {message}")

    return step


_SIMPLE = {
    "tt.load": access.load,
    "tt.store": access.store,
    "tt.get_program_id": _program_id,
    "tt.get_num_programs": _program_count,
    "tt.split": _split,
    "tt.assert": _assertion,
}
