"""Runs a grid of blocks, one after another."""

import itertools
import random
from collections.abc import Sequence

import numpy as np

from ptxemu.errors import Hazard, Unsupported
from ptxemu.machine import shared_memory
from ptxemu.machine.block import Block
from ptxemu.machine.global_memory import GlobalMemory, Span
from ptxemu.machine.parameters import Parameters, Value
from ptxemu.program import decoded
from ptxemu.scheduler import Schedule, Scheduler

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


def launch(
    ptx: str,
    grid: Sequence[int],
    shared_bytes: int,
    values: Sequence[Value],
    spans: Sequence[Span],
    schedule: Schedule,
    chance: random.Random,
) -> int:
    """Runs the kernel on its parameters' `values`, which may point into `spans`. Returns the instructions run."""
    program = decoded(ptx)
    name = program.entry.name
    if len(values) != len(program.entry.parameters):
        raise Unsupported(f"{name} has {len(program.entry.parameters)} parameters, and {len(values)} were given")
    if shared_bytes > shared_memory.LIMIT:
        raise Hazard(f"{name} asks for {shared_bytes} bytes of shared memory, and a block has {shared_memory.LIMIT}")
    sizes = (*map(int, grid), 1, 1)[:3]
    if not 1 <= len(grid) <= 3 or any(size > limit for size, limit in zip(sizes, _GRID_LIMITS)):
        raise Hazard(f"{name} is launched on the grid {tuple(grid)}, and the limits are {_GRID_LIMITS}")
    indices = [index[::-1] for index in itertools.product(*map(range, sizes[::-1]))]
    if schedule == "early":
        indices.reverse()
    elif schedule == "random":
        chance.shuffle(indices)

    memory, instructions = GlobalMemory(spans, program.listing), 0
    parameters = Parameters(values, memory.address_of)
    for index in indices:
        block = Block(program.entry.threads, program.listing, parameters, memory, shared_bytes, program.shared_grain)
        program.registers.reset(index, sizes)
        memory.begin_block(index, block.order)
        scheduler = Scheduler(program, block, schedule, chance)
        try:
            with np.errstate(all="ignore"):
                scheduler.run()
        except (Hazard, Unsupported) as error:
            raise type(error)(f"{name}, block {index}, {block.instruction}: {error}") from None
        instructions += scheduler.instructions
    return instructions
