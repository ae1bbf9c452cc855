"""What a decoder works with: one instruction's modifiers and operands, and the step that it turns them into."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptxemu.errors import Hazard, Unsupported
from ptxemu.machine.block import Block
from ptxemu.machine.registers import WARP, Mask, Register, Registers
from ptxemu.parse import Instruction

INTEGERS = tuple(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))
FLOATS = ("f32", "f32x2", "f64", "f16", "f16x2", "bf16", "bf16x2")
# How a register of each type is viewed. The formats that numpy lacks are held as their bits.
DTYPES = {name: np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}") for name in INTEGERS} | {
    name: np.dtype(code) for name, code in zip((*FLOATS, "pred"), ("f4", "u8", "f8", "f2", "u4", "u2", "u4", "?"))
}

Run = Callable[[Block, Mask], None]


@dataclass(slots=True)
class Step:
    """A decoded instruction. It acts on all the threads in a mask at once."""

    run: Run
    held: Callable[[Block, Mask], Mask] | None = None  # the threads that cannot yet run it
    then_held: Callable[[Block, Mask], Mask] | None = None  # the threads that have run it and cannot yet go on
    whole_warps: bool = False  # it waits for the warp's other threads to reach it
    jump: Callable[[Mask], list[tuple[str | None, Mask]]] | None = None  # where threads go: a label, or None to exit
    shared_grain: int = 8  # its narrowest access to shared memory


Decoder = Callable[["Decoding"], Run | Step]
DECODERS: dict[str, Decoder] = {}
FLOAT_DECODERS: dict[str, Decoder] = {}  # tried first, for an instruction whose last modifier is a floating-point type


def decodes(*names: str, table: dict[str, Decoder] = DECODERS) -> Callable[[Decoder], Decoder]:
    def register(decoder: Decoder) -> Decoder:
        table.update(dict.fromkeys(names, decoder))
        return decoder

    return register


def nothing(block: Block, mask: Mask) -> None:
    """The run of a step that only waits or jumps, or that has no effect which is modelled."""


def elements(operand: str) -> list[str]:
    return re.findall(r"[^\s,{}\[\]]+", operand)


def warps_in(mask: Mask) -> np.ndarray:
    return np.flatnonzero(mask.reshape(-1, WARP).any(axis=1))


def whole_warps_in(mask: Mask) -> np.ndarray:
    warps = warps_in(mask)
    if np.count_nonzero(mask) != len(warps) * WARP:
        raise Hazard("only part of a warp runs an instruction that needs all 32 threads")
    return warps


def uniform(values: np.ndarray, what: str) -> int:
    if (values != values[0]).any():
        raise Hazard(f"the threads do not agree on {what}")
    return int(values[0])


class Vector:
    """Registers of one width, moved together as an array with a row for each."""

    def __init__(self, bank: np.ndarray, rows: list[int]) -> None:
        self._bank, self._rows = bank, np.array(rows)
        self.size = len(rows)

    def get(self, threads: slice = slice(None)) -> np.ndarray:
        return self._bank[self._rows, threads]

    def put(self, values: np.ndarray, threads: slice = slice(None)) -> None:
        self._bank[self._rows, threads] = values


class Decoding:
    """A decoder takes each modifier that it understands. One that is left over makes the instruction unsupported."""

    def __init__(
        self,
        instruction: Instruction,
        name: str,
        registers: Registers,
        symbols: dict[str, int],
        jump_tables: dict[str, list[str]],
    ) -> None:
        self.name, self.operands, self.jump_tables = name, instruction.operands, jump_tables
        self.modifiers = instruction.opcode[len(name) :].split(".")[1:]
        self.threads = registers.threads
        self.reads: set[Register] = set()
        self.writes: set[Register] = set()
        self._scopes, self._registers, self._symbols = instruction.scopes, registers, symbols

    def option(self, *choices: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def choice(self, *choices: str) -> str:
        if (modifier := self.option(*choices)) is None:
            raise Unsupported(f"{self.name} is known only with one of .{', .'.join(choices)}")
        return modifier

    def require(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.choice(modifier)

    def take_operands(self, *counts: int) -> list[str]:
        if len(self.operands) not in counts:
            raise Unsupported(f"{self.name} is not known with {len(self.operands)} operands")
        return self.operands

    def register(self, name: str) -> Register:
        if (register := self._registers.find(name, self._scopes)) is None:
            raise Unsupported(f"{name} is not a declared register")
        return register

    def bits(self, operand: str, width: int) -> np.ndarray:
        """A register's row whatever its width, or a constant of this width."""
        if register := self._registers.find(operand, self._scopes):
            self.reads.add(register)
            return self._registers.row(register)
        if operand in self._registers.special:
            return self._registers.special[operand]
        return self._registers.constant(self.number(operand, width), width)

    def number(self, operand: str, width: int = 64) -> int:
        symbol, _, offset = operand.partition("+")
        try:
            if symbol in self._symbols:
                return self._symbols[symbol] + int(offset or "0", 0)
            if operand[:2] in ("0f", "0F", "0d", "0D"):
                return int(operand[2:], 16)
            if "." in operand:
                return int.from_bytes(struct.pack({32: "<f", 64: "<d"}[width], float(operand)), "little")
            return int(operand.removesuffix("U"), 0)
        except (ValueError, KeyError):
            raise Unsupported(f"the operand {operand}") from None

    def source(self, operand: str, kind: str) -> np.ndarray:
        """A live view of an operand as a PTX type. A wider register gives its low bits."""
        dtype = DTYPES[kind]
        row = self.bits(operand, 1 if kind == "pred" else dtype.itemsize * 8)
        if row.itemsize < dtype.itemsize or (row.dtype == bool) != (kind == "pred"):
            raise Unsupported(f"{operand} does not hold a .{kind}")
        if row.itemsize > dtype.itemsize:
            return row.view(dtype)[:: row.itemsize // dtype.itemsize]
        return row if row.dtype == dtype else row.view(dtype)

    def condition(self, operand: str) -> Callable[[], Mask]:
        row = self.source(operand.removeprefix("!"), "pred")
        return row.__invert__ if operand.startswith("!") else row.view

    def target(self, operand: str, kind: str) -> np.ndarray:
        """Where a result goes. An integer is extended to fill a wider register."""
        dtype = DTYPES[kind]
        if operand == "_":
            return np.empty(self.threads, dtype)
        register = self.register(operand)
        self.writes.add(register)
        row = self._registers.row(register)
        if row.itemsize == dtype.itemsize:
            return row if row.dtype == dtype else row.view(dtype)
        if row.itemsize < dtype.itemsize or kind not in INTEGERS:
            raise Unsupported(f"{operand} cannot hold a .{kind}")
        return row

    def vector(self, operand: str, written: bool = False) -> Vector:
        """A list of 32-bit registers."""
        registers = [self.register(name) for name in elements(operand)]
        if any(bits != 32 for bits, _ in registers):
            raise Unsupported(f"{self.name} is known only with 32-bit registers")
        (self.writes if written else self.reads).update(registers)
        return Vector(self._registers.banks[32], [row for _, row in registers])

    def address(self, operand: str) -> Callable[[], np.ndarray]:
        """Each thread's value of `[base + offset]`, which wraps at the width of the base."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        row = self.bits(base, 64)
        displacement = row.dtype.type(self.number(offset or "0") % 2 ** (row.itemsize * 8))
        return lambda: (row + displacement).astype(np.int64)

    def compute(self, kind: str, function: Callable[..., np.ndarray], *source_kinds: str) -> Run:
        """The run of `result, source...`, where the result depends on nothing but the sources."""
        result, *operands = self.take_operands(1 + len(source_kinds))
        sources = [self.source(operand, source_kind) for operand, source_kind in zip(operands, source_kinds)]
        target = self.target(result, kind)

        def run(block: Block, mask: Mask) -> None:
            np.copyto(target, function(*sources), "unsafe", mask)

        return run
