"""Decodes a kernel once, into steps that are bound to one register file."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import ptxemu.isa  # noqa: F401
from ptxemu.errors import Unsupported
from ptxemu.isa.decoding import DECODERS, FLOAT_DECODERS, FLOATS, Decoder, Decoding, Step, nothing
from ptxemu.machine import shared_memory
from ptxemu.machine.parameters import parameter_address
from ptxemu.machine.registers import Mask, Register, Registers
from ptxemu.parse import Instruction, parse


@dataclass(slots=True)
class Line:
    step: Step
    guard: Callable[[], Mask] | None
    reads: set[Register]
    writes: set[Register]
    is_move: bool = False
    is_stop: bool = False  # threads return to the scheduler before it: it may hold them, or others may join them there


@functools.cache
def _decoder(opcode: str) -> tuple[str, Decoder]:
    """The decoder whose name is the longest prefix of the opcode."""
    parts = opcode.split(".")
    if parts[-1] in FLOATS and parts[0] in FLOAT_DECODERS:
        return parts[0], FLOAT_DECODERS[parts[0]]
    for length in range(len(parts), 0, -1):
        if (name := ".".join(parts[:length])) in DECODERS:
            return name, DECODERS[name]
    raise Unsupported("unknown instruction")


class Program:
    """`lines[pc]` is the decoded `listing[pc]`. Every instruction is decoded, whether or not a launch reaches it."""

    def __init__(self, ptx: str) -> None:
        self.entry = parse(ptx)
        self.registers = Registers(self.entry)
        self.lines: list[Line] = []
        self.listing: list[Instruction] = []
        self._symbols = {name: parameter_address(position) for position, name in enumerate(self.entry.parameters)}
        self._symbols["global_smem"] = shared_memory.BASE
        self._pcs = []
        end = Instruction("ret", [], None, (), "ret", ptx.count("\n"), "")
        for instruction in [*self.entry.instructions, end]:
            self._pcs.append(len(self.lines))
            try:
                self._add(instruction)
            except Unsupported as error:
                raise Unsupported(f"{self.entry.name}, {instruction}: {error}") from None
        self.shared_grain = min(line.step.shared_grain for line in self.lines)
        for (_, label), position in self.entry.labels.items():
            if not label.startswith("$L__tmp"):  # those only mark ranges for the debugger
                self.lines[self._pcs[position]].is_stop = True

    def _add(self, instruction: Instruction) -> None:
        name, decoder = _decoder(instruction.opcode)
        d = Decoding(instruction, name, self.registers, self._symbols, self.entry.jump_tables)
        decoded = decoder(d)
        if d.modifiers:
            raise Unsupported(f"unknown modifier .{d.modifiers[0]}")
        step = decoded if isinstance(decoded, Step) else Step(decoded)
        guard = d.condition(instruction.guard) if instruction.guard else None
        self.lines.append(Line(step, guard, d.reads, d.writes, name == "mov", step.held is not None))
        self.listing.append(instruction)
        if step.then_held is not None:
            self.lines.append(Line(Step(nothing, held=step.then_held), None, set(), set(), is_stop=True))
            self.listing.append(instruction)

    def destination(self, pc: int, label: str) -> int:
        for scope in self.listing[pc].scopes:
            if (scope, label) in self.entry.labels:
                return self._pcs[self.entry.labels[scope, label]]
        raise Unsupported(f"there is no label {label}")


@functools.lru_cache(maxsize=6)
def decoded(ptx: str) -> Program:
    return Program(ptx)
