"""An mbarrier must be initialised, with a count that it can hold, before anything uses it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernelvet.ptx.bits import UNKNOWN, Bits
from kernelvet.ptx.flow import Flow
from kernelvet.ptx.rules import Fault
from kernelvet.ptx.syntax import Instruction

INIT, COMMIT = "mbarrier.init", "tcgen05.commit"
WAITS = ("mbarrier.try_wait", "mbarrier.test_wait")
_USES = (*WAITS, COMMIT, "mbarrier.arrive", "mbarrier.expect_tx", "cp.async.bulk")
_LARGEST_COUNT = 2**20 - 1


def address(flow: Flow, instruction: Instruction) -> Bits:
    """Of the barrier that an instruction names, for each thread. The higher bits say which block of a cluster."""
    places = [operand for operand in instruction.operands if operand.startswith("[")]
    return flow.read(places[-1], instruction).field(0, 24) if places else UNKNOWN


def any_address(flow: Flow, instruction: Instruction) -> tuple[int, int]:
    """The value and the known bits that the addresses of all its runners have in common."""
    value, known = address(flow, instruction)
    if len(value) > 1:
        running = flow.members(flow.runners(instruction))
        value, known = value[running], known[running]
    common = int(np.bitwise_and.reduce(known & ~(value ^ value[0])))
    return int(value[0]) & common, common


def may_coincide(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return not (first[0] ^ second[0]) & first[1] & second[1]


def check(flow: Flow) -> Iterator[Fault]:
    for init in flow.find(INIT):
        count = flow.constant(init, 1)
        if count is not None and not 1 <= count <= _LARGEST_COUNT:
            yield Fault("mbarrier-count", init, f"an mbarrier's count is {count:,}; it must be 1 to {_LARGEST_COUNT:,}")


def check_kernel(flow: Flow) -> Iterator[Fault]:
    initialised = {init: any_address(flow, init) for init in flow.find(INIT)}
    reported = set()
    for use in flow.find(*_USES):
        if "mbarrier" not in use.opcode or (place := any_address(flow, use)) in reported:
            continue
        flow.budget.spend(len(initialised))
        inits = [init for init, other in initialised.items() if may_coincide(place, other)]
        if not inits:
            message = f"{use.name} uses an mbarrier that no mbarrier.init initialises"
        elif all(_comes_after(flow, init, use) for init in inits):
            message = f"{use.name} uses an mbarrier before line {inits[0].line} initialises it"
        else:
            continue
        reported.add(place)
        yield Fault("mbarrier-init", use, message)


def _comes_after(flow: Flow, init: Instruction, use: Instruction) -> bool:
    """Whether every thread that might initialise the barrier must have used it first."""
    threads = flow.runners(init)
    if threads & ~flow.runners(use):
        return False
    return init.index > use.index and init not in flow.walk(0, threads, [use, init]).stops
