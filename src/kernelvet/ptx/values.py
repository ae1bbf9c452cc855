"""Constant propagation: what each thread's registers are known to hold, worked out on demand.

Three things that the hardware chooses are given one of the values that it could choose, since a right kernel is right
for each: shared variables lie in order, a kernel's only allocation starts at column 0, and `elect.sync` picks lane 0.
"""

from __future__ import annotations

import bisect
import functools
import re
from collections import defaultdict

import numpy as np

from kernelvet.ptx import bits
from kernelvet.ptx.bits import UNKNOWN, Bits, exactly
from kernelvet.ptx.blocks import Block, Budget, Graph
from kernelvet.ptx.syntax import Function, Instruction

WARP = 32

_INTEGER = re.compile(r"(-?)(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")
_TYPES = {f"{kind}{width}": (width, kind == "s") for kind in "bsu" for width in (8, 16, 32, 64)} | {"pred": (1, False)}
_BINARY = {"add": bits.add, "sub": bits.subtract, "and": bits.both, "or": bits.either, "xor": bits.differ}
_RESERVED_SHARED_BYTES = 1024
_DEEPEST = 60  # of definitions that wait for one another, well within Python's stack
_STEPS_TO_EVALUATE = 20


def literal(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    if not match:
        return None
    digits = match[2]
    return int(match[1] + digits, 8 if digits.isdigit() and digits[0] == "0" else 0)


class Values:
    def __init__(self, function: Function, graph: Graph, budget: Budget) -> None:
        self._instructions, self._graph, self._budget = function.instructions, graph, budget
        self._thread = np.arange(function.most_threads, dtype=np.uint64)
        self._static = {variable.name for variable in function.variables if variable.size}
        self._fixed = self._special_registers(function) | _addresses(function)
        self._writers: dict[str, list[int]] = defaultdict(list)
        for instruction in function.instructions:
            for register in instruction.results():
                self._writers[register].append(instruction.index)
        self._written: dict[tuple[int, str], Bits] = {}
        self._on_entry: dict[tuple[Block, str], Bits] = {}
        self._depth = 0
        self._allocation_loads: set[int] = set()
        self._find_allocation_loads()

    def read(self, operand: str, at: Instruction) -> Bits:
        """A register, a number or an address in brackets, just before `at` runs."""
        if operand.startswith("["):
            base, _, offset = operand.strip("[]").partition("+")
            return bits.add(self._plain(base, at), self._plain(offset, at)) if offset else self._plain(base, at)
        if operand.startswith("!"):
            return bits.truncate(bits.invert(self._plain(operand[1:], at)), 1)
        return self._plain(operand, at)

    def _plain(self, name: str, at: Instruction) -> Bits:
        if name in self._writers:
            return self._register(name, at.index)
        if name not in self._fixed:
            number = literal(name)
            self._fixed[name] = UNKNOWN if number is None else exactly(number)
        return self._fixed[name]

    def _special_registers(self, function: Function) -> dict[str, Bits]:
        """Without `.reqntid`, a kernel that never asks for `tid.y` or `tid.z` is taken to have a flat block."""
        thread = self._thread
        found = {"%laneid": exactly(thread % WARP), "WARP_SZ": exactly(WARP)}
        if function.block:
            x, y, _ = function.block
            for axis, extent, stride in zip("xyz", function.block, (1, x, x * y)):
                found[f"%tid.{axis}"], found[f"%ntid.{axis}"] = exactly(thread // stride % extent), exactly(extent)
        elif not any("tid.y" in i.text or "tid.z" in i.text for i in function.instructions):
            found["%tid.x"] = exactly(thread)
        return found

    def _find_allocation_loads(self) -> None:
        """The loads that fetch the address which the only `tcgen05.alloc` wrote."""
        allocations = [i for i in self._instructions if i.opcode.startswith("tcgen05.alloc")]
        if len(allocations) != 1:
            return
        allocation = allocations[0]
        slot = self.read(allocation.operand(0), allocation).single()
        if slot is None:
            return
        # Triton reuses the slot at once, so in dynamic shared memory only the very next load is trusted.
        own_variable = any(self._fixed[name].single() == slot for name in self._static)
        loads = [i for i in self._instructions if re.fullmatch(r"ld(\.volatile)?\.shared(::cta)?\.[bsu]32", i.opcode)]
        if not own_variable:
            loads = [load for load in loads if load.index > allocation.index][:1]
        self._allocation_loads = {load.index for load in loads if self.read(load.operand(1), load).single() == slot}
        self._written.clear()
        self._on_entry.clear()

    def _last_writer(self, register: str, start: int, end: int) -> int | None:
        writers = self._writers[register]
        position = bisect.bisect_left(writers, end)
        return writers[position - 1] if position and writers[position - 1] >= start else None

    def _register(self, register: str, index: int) -> Bits:
        block, writers = self._graph.block_at[index], self._writers[register]
        writer = writers[0] if len(writers) == 1 else self._last_writer(register, block.start, index)
        if writer is not None:
            return self._after(writer, register)
        if (block, register) not in self._on_entry:
            reaching = self._reaching(register, block)
            self._on_entry[block, register] = functools.reduce(bits.join, reaching) if reaching else UNKNOWN
        return self._on_entry[block, register]

    def _reaching(self, register: str, block: Block) -> list[Bits]:
        """What may be in the register when the block begins."""
        found, seen, waiting = [], set(), list(block.predecessors)
        while waiting:
            self._budget.spend()
            earlier = waiting.pop()
            if earlier not in seen:
                seen.add(earlier)
                writer = self._last_writer(register, earlier.start, earlier.end)
                if writer is not None:
                    found.append(self._after(writer, register))
                elif (earlier, register) in self._on_entry:
                    found.append(self._on_entry[earlier, register])
                else:
                    waiting += earlier.predecessors
        return found

    def _after(self, index: int, register: str) -> Bits:
        key = index, register
        if key in self._written or self._depth == _DEEPEST:
            return self._written.get(key, UNKNOWN)
        self._budget.spend(_STEPS_TO_EVALUATE)
        self._written[key] = UNKNOWN  # which is what a loop that depends on itself finds
        self._depth += 1
        instruction = self._instructions[index]
        value = self._result(instruction, register)
        if instruction.guard and len(self._writers[register]) > 1:
            value = bits.select(value, self._register(register, index), self.read(instruction.guard, instruction))
        self._depth -= 1
        self._written[key] = value
        return value

    def _result(self, instruction: Instruction, register: str) -> Bits:
        operation, results = instruction.parts[0], instruction.results()
        if instruction.index in self._allocation_loads:
            return exactly(0)
        if operation == "elect":
            whole_warp = self.read(instruction.operand(1), instruction).field(0, WARP).single() == 2**WARP - 1
            return exactly(self._thread % WARP == 0) if whole_warp and register == results[-1] else UNKNOWN
        if instruction.parts[-1] not in _TYPES or "sat" in instruction.parts:
            return UNKNOWN
        width, signed = _TYPES[instruction.parts[-1]]
        if operation == "mov":
            return self._moved(instruction, register, width)
        if register != results[0]:
            return UNKNOWN
        if operation == "cvt":
            if len(instruction.parts) != 3 or instruction.parts[1] not in _TYPES:
                return UNKNOWN
            source = bits.extend(self.read(instruction.operand(1), instruction), width, signed)
            return bits.extend(source, *_TYPES[instruction.parts[1]])
        result = self._arithmetic(instruction, width, signed)
        return bits.truncate(result, min(64, 2 * width) if "wide" in instruction.parts else width)

    def _moved(self, instruction: Instruction, register: str, width: int) -> Bits:
        """`mov` also packs and unpacks vectors."""
        targets, sources = (instruction.operand(side).strip("{}").split(",") for side in (0, 1))
        if register not in targets or max(len(targets), len(sources)) > min(4, width):
            return UNKNOWN
        step = width // len(sources)
        whole = bits.truncate(self.read(sources[0], instruction), step)
        for position, source in enumerate(sources[1:], 1):
            piece = bits.truncate(self.read(source, instruction), step)
            whole = bits.either(whole, bits.shift_left(piece, exactly(position * step)))
        step = width // len(targets)
        return whole.field(targets.index(register) * step, step) if len(targets) > 1 else whole

    def _arithmetic(self, instruction: Instruction, width: int, signed: bool) -> Bits:
        def raw(position: int) -> Bits:
            return self.read(instruction.operand(position), instruction)

        def typed(position: int) -> Bits:
            return bits.extend(raw(position), width, signed)

        match instruction.parts[:-1]:
            case [operation] if operation in _BINARY:
                return _BINARY[operation](raw(1), raw(2))
            case ["not"]:
                return bits.invert(raw(1))
            case ["neg"]:
                return bits.subtract(exactly(0), raw(1))
            case ["mul", "lo" | "wide"]:
                return bits.multiply(typed(1), typed(2))
            case ["mad", "lo" | "wide"]:
                return bits.add(bits.multiply(typed(1), typed(2)), raw(3))
            case ["div" | "rem" as operation]:
                return bits.divide(typed(1), typed(2), remainder=operation == "rem")
            case ["shl"]:
                return bits.shift_left(raw(1), raw(2).field(0, 32))
            case ["shr"]:
                return bits.shift_right(typed(1), raw(2).field(0, 32), signed)
            case ["bfe"]:
                low, length = raw(2).single(), raw(3).single()
                if low is not None and length and low + length <= width:
                    return bits.extend(raw(1).field(low, length), length, signed)
            case ["selp"]:
                return bits.select(raw(1), raw(2), raw(3))
            case ["setp", relation]:
                return bits.compare(relation, typed(1), typed(2), signed)
            case ["cvta", "shared" | "shared::cta"] | ["cvta", "to", "shared" | "shared::cta"]:
                return raw(1)
            case ["shfl", "sync", "idx"]:
                lane = raw(2).single()
                if lane is not None and lane < WARP and raw(3).single() == WARP - 1:
                    return self._from_lane(raw(1), lane)
        return UNKNOWN

    def _from_lane(self, value: Bits, lane: int) -> Bits:
        source = np.minimum(self._thread // WARP * WARP + lane, len(self._thread) - 1)
        return value if len(value.value) == 1 else Bits(value.value[source], value.known[source])


def _addresses(function: Function) -> dict[str, Bits]:
    """Dynamic shared memory follows the static variables, and all its names mean the same place."""
    found, free = {}, _RESERVED_SHARED_BYTES
    for variable in function.variables:
        if variable.size:
            free += -free % variable.alignment
            found[variable.name] = exactly(free)
            free += variable.size
    dynamic = [variable for variable in function.variables if not variable.size]
    free += -free % max((variable.alignment for variable in dynamic), default=1)
    return found | {variable.name: exactly(free) for variable in dynamic}
