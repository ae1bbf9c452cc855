"""Which part of tensor memory an instruction touches, and whether it may."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernelvet.ptx.flow import Flow, first_thread
from kernelvet.ptx.rules import Fault
from kernelvet.ptx.rules.descriptors import shape
from kernelvet.ptx.syntax import Instruction
from kernelvet.ptx.values import WARP, literal

LOAD, STORE, MMA = "tcgen05.ld", "tcgen05.st", "tcgen05.mma"
_COLUMNS_PER_REPEAT = {"32x32b": 1, "16x32bx2": 1, "16x64b": 2, "16x128b": 4, "16x256b": 8}


class Span(NamedTuple):
    """For each thread, columns that are certainly touched. There may be more."""

    known: int  # the threads for which the rest holds
    lane: np.ndarray
    start: np.ndarray
    end: np.ndarray
    half: bool  # it takes only 16 of each warp's 32 lanes


class Spans:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._spans: dict[tuple[Instruction, bool], list[Span]] = {}

    def of(self, instruction: Instruction, inputs: bool = False) -> list[Span]:
        """With `inputs`, an MMA's A operand counts beside its accumulator."""
        if (instruction, inputs) not in self._spans:
            spans = self._of_mma(instruction, inputs) if instruction.name == MMA else self._of_transfer(instruction)
            self._spans[instruction, inputs] = [span for span in spans if span.known]
        return self._spans[instruction, inputs]

    def overlap(self, first: list[Span], second: list[Span]) -> int:
        """The threads for which the two certainly share a cell."""
        threads = 0
        for a in first:
            for b in second:
                self._flow.budget.spend(5)
                shared = (a.start < b.end) & (b.start < a.end)
                if a.half and b.half:
                    shared = shared & (a.lane % WARP == b.lane % WARP)
                threads |= a.known & b.known & self._flow.threads(shared)
        return threads

    def _span(self, instruction: Instruction, operand: str, columns: int, half: bool, offset: int = 0) -> Span:
        address = self._flow.read(operand, instruction).field(0, 32)
        lane, column = np.divmod(address.value, np.uint64(2**16))
        return Span(self._flow.threads(address.exact), lane, column + offset, column + offset + columns, half)

    def _of_mma(self, mma: Instruction, inputs: bool) -> Iterator[Span]:
        m, n = shape(self._flow, mma) or (0, 0)
        plain = mma.qualifier("cta_group") == "1" and "ws" not in mma.parts
        # The other forms fold a short accumulator's columns into the lanes that it leaves free.
        columns = n if plain or m == 256 else n // 4
        yield self._span(mma, mma.operand(0), max(1, columns), half=m < 128)
        if inputs and mma.operand(1).startswith("["):
            yield self._span(mma, mma.operand(1), 1, half=m < 128)

    def _of_transfer(self, instruction: Instruction) -> Iterator[Span]:
        form = re.search(r"\.(\d+x\d+b(?:x2)?)\.x(\d{1,3})\b", instruction.opcode)
        position = next((at for at, operand in enumerate(instruction.operands) if operand.startswith("[")), None)
        if not form or form[1] not in _COLUMNS_PER_REPEAT or position is None:
            return
        columns = _COLUMNS_PER_REPEAT[form[1]] * int(form[2]) * (2 if "pack::16b" in instruction.opcode else 1)
        address, half = instruction.operand(position), form[1] != "32x32b"
        yield self._span(instruction, address, columns, half)
        split = literal(instruction.operand(position + 1)) if form[1] == "16x32bx2" else None
        if split and 0 < split < 2**16:
            yield self._span(instruction, address, columns, half, split)


def check_kernel(flow: Flow, spans: Spans) -> Iterator[Fault]:
    allocations = flow.find("tcgen05.alloc")
    allocated = flow.constant(allocations[0], 1) if len(allocations) == 1 else None
    own_quarter = np.arange(flow.function.most_threads, dtype=np.uint64) // WARP % 4
    for instruction in flow.find(LOAD, STORE, MMA):
        for span in spans.of(instruction, inputs=True):
            if allocated and (outside := _certain(flow, instruction, span.known & flow.threads(span.end > allocated))):
                last = _element(span.end, first_thread(outside)) - 1
                message = f"{instruction.name} reaches column {last}, and {allocated} columns are allocated"
                yield Fault("tmem-bounds", instruction, message)
            # Working kernels leave the warp's share of the address at 0, and get their own lanes.
            foreign = flow.threads((span.lane >= WARP) & (span.lane // WARP != own_quarter))
            if instruction.name != MMA and (strays := _certain(flow, instruction, span.known & foreign)):
                warp, lane = first_thread(strays) // WARP, _element(span.lane, first_thread(strays))
                own = warp % 4 * WARP
                message = f"warp {warp} addresses lane {lane}, and may touch only lanes {own} to {own + WARP - 1}"
                yield Fault("tmem-lanes", instruction, message)


def _certain(flow: Flow, instruction: Instruction, culprits: int) -> int:
    """An unknown condition might keep out just the warps at fault, unless they are all, or cannot avoid it."""
    runners = flow.runners(instruction)
    if not runners & ~culprits:
        return runners
    culprits &= flow.launched(instruction)
    return culprits and culprits & ~flow.walk(0, culprits, [instruction]).exits


def _element(array: np.ndarray, thread: int) -> int:
    return int(array[thread if len(array) > 1 else 0])
