"""Runs one block: chooses which threads go next, and when asynchronous work takes effect.

All the threads that are at one instruction run it together. They part at a branch or a wait, and join again wherever
they meet. Hazards do not depend on this order, because they are found from happens-before and not from timing.
"""

import random
from collections.abc import Hashable
from typing import Literal

import numpy as np

from ptxemu.errors import Hazard
from ptxemu.isa.decoding import warps_in
from ptxemu.isa.wgmma import check_busy
from ptxemu.machine.block import Block
from ptxemu.machine.registers import WARP, Mask
from ptxemu.program import Program

Schedule = Literal["late", "early", "random"]
SCHEDULES: tuple[Schedule, ...] = ("late", "early", "random")
MAX_INSTRUCTIONS = 20_000_000  # in one block


def _in_partial_warps(mask: Mask) -> Mask:
    return mask & ~np.repeat(mask.reshape(-1, WARP).all(axis=1), WARP)


class Scheduler:
    def __init__(self, program: Program, block: Block, schedule: Schedule, chance: random.Random) -> None:
        self._program, self._block, self._schedule, self._chance = program, block, schedule, chance
        self._threads: dict[int, Mask] = {0: np.ones(block.threads, bool)}  # by the instruction that they are at
        self.instructions = 0

    def run(self) -> None:
        block = self._block
        while self._threads:
            self._finish_some_work()
            block.awaited.clear()
            if chosen := self._choose():
                self._advance(*chosen)
            elif block.queues:
                block.finish(self._awaited_queue())
            else:
                raise self._deadlock()
            if self.instructions > MAX_INSTRUCTIONS:
                raise Hazard(f"the block has not ended after {MAX_INSTRUCTIONS} instructions")
        block.check_exit()

    def _finish_some_work(self) -> None:
        queues = self._block.queues
        while queues and self._schedule == "early":
            self._block.finish(next(iter(queues)))
        while queues and self._schedule == "random" and self._chance.random() < 0.5:
            self._block.finish(self._chance.choice(list(queues)))

    def _awaited_queue(self) -> Hashable:
        """When no thread can run, only work that one of them waits for takes effect."""
        queues, awaited = self._block.queues, self._block.awaited
        wanted = (key for key, queue in queues.items() if any(work.signals in awaited for work in queue))
        return next(wanted, next(iter(queues)))

    def _choose(self) -> tuple[int, Mask] | None:
        """Takes threads that can run. The lowest instruction goes first, which lets the others be caught up with."""
        places = sorted(self._threads)
        if self._schedule == "random":
            self._chance.shuffle(places)
        for pc in places:
            going = self._free_to_go(pc, self._threads[pc])
            if not going.any():
                continue
            if self._schedule == "random" and going.all():
                first = self._chance.randrange(1, 2 ** (len(going) // WARP))
                going = (first >> np.arange(len(going)) // WARP & 1).astype(bool)
            staying = self._threads.pop(pc) & ~going
            self._place(pc, staying)
            return pc, going
        return None

    def _free_to_go(self, pc: int, mask: Mask) -> Mask:
        line = self._program.lines[pc]
        if line.step.whole_warps:
            mask = mask & ~_in_partial_warps(mask)
        if line.step.held is not None:
            mask = mask & ~line.step.held(self._block, mask if line.guard is None else mask & line.guard())
        return mask

    def _place(self, pc: int, mask: Mask) -> None:
        if mask.any():
            self._threads[pc] = self._threads[pc] | mask if pc in self._threads else mask

    def _advance(self, pc: int, mask: Mask) -> None:
        """Runs threads up to the next branch, or to a place where they may have to wait."""
        block, lines, start = self._block, self._program.lines, pc
        diverged = _in_partial_warps(mask).any()
        line = lines[pc]
        while True:
            block.pc, step = pc, line.step
            active = mask if line.guard is None else mask & line.guard()
            if active is mask or active.any():
                if block.busy:
                    check_busy(block, active, line.reads, line.writes, line.is_move)
                step.run(block, active)
            if step.jump is not None:
                for label, threads in step.jump(active):
                    if label is not None:
                        self._place(self._program.destination(pc, label), threads)
                pc, mask = pc + 1, mask & ~active
                break
            pc += 1
            line = lines[pc]
            if line.is_stop or pc in self._threads or (diverged and line.step.whole_warps):
                break
        self._place(pc, mask)
        self.instructions += pc - start

    def _deadlock(self) -> Hazard:
        block = self._block
        block.pc = min(self._threads, key=lambda pc: not block.listing[pc].opcode.startswith("mbarrier"))
        places = [
            f"warps {warps_in(mask).tolist()} wait " + ("here" if pc == block.pc else f"at {block.listing[pc]}")
            for pc, mask in sorted(self._threads.items())
        ]
        barriers = sorted(f"an awaited mbarrier's {barrier}" for barrier in block.awaited)
        return Hazard("deadlock: " + "; ".join(places + barriers))
