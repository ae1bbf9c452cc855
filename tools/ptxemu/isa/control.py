"""Branches, block barriers and fences."""

import numpy as np

from ptxemu.errors import Hazard
from ptxemu.isa.decoding import Decoding, Run, Step, decodes, nothing, uniform, warps_in, whole_warps_in
from ptxemu.machine.block import Block
from ptxemu.machine.order import Stream
from ptxemu.machine.registers import WARP, Mask


@decodes("bra")
def branch(d: Decoding) -> Step:
    d.option("uni")
    (label,) = d.take_operands(1)
    return Step(nothing, jump=lambda mask: [(label, mask)])


@decodes("brx.idx")
def indexed_branch(d: Decoding) -> Step:
    d.option("uni")
    operand, table = d.take_operands(2)
    index, labels = d.source(operand, "u32"), d.jump_tables[table]

    def check(block: Block, mask: Mask) -> None:
        if index[mask].max() >= len(labels):
            raise Hazard(f"jumps to entry {index[mask].max()} of a table of {len(labels)}")

    return Step(check, jump=lambda mask: [(label, mask & (index == i)) for i, label in enumerate(labels)])


@decodes("ret", "exit")
def leave(d: Decoding) -> Step:
    d.option("uni")
    return Step(nothing, jump=lambda mask: [(None, mask)])


@decodes("trap")
def trap(d: Decoding) -> Run:
    def run(block: Block, mask: Mask) -> None:
        raise Hazard("the kernel traps")

    return run


@decodes("bar", "barrier")
def block_barrier(d: Decoding) -> Step:
    d.option("cta")
    d.option("aligned")
    waits = d.choice("sync", "arrive") == "sync"
    operands = d.take_operands(1, 2)
    number = d.source(operands[0], "u32")
    threads = d.source(operands[1] if len(operands) > 1 else str(d.threads), "u32")

    def arrive(block: Block, mask: Mask) -> None:
        count = uniform(threads[mask], "the barrier's count")
        block.barriers.arrive(uniform(number[mask], "the barrier"), count, whole_warps_in(mask), waits)

    def still_waiting(block: Block, mask: Mask) -> Mask:
        return mask & np.repeat(block.barriers.awaited >= 0, WARP)

    return Step(arrive, then_held=still_waiting, whole_warps=True)


@decodes("bar.warp.sync")
def warp_barrier(d: Decoding) -> Step:
    return Step(nothing, whole_warps=True)


@decodes("fence.proxy.async")
def proxy_fence(d: Decoding) -> Run:
    space = d.option("shared::cta", "shared::cluster", "global")
    streams = [] if space == "global" else [Stream.FENCED_SHARED]
    streams += [Stream.FENCED_GLOBAL] if space in (None, "global") else []

    def run(block: Block, mask: Mask) -> None:
        for stream in streams:
            block.order.fence(warps_in(mask), stream)

    return run


@decodes("fence", "membar")
def memory_fence(d: Decoding) -> Run:
    """These order nothing by themselves, and the emulator follows no synchronisation through flags in memory."""
    d.option("mbarrier_init")
    d.option("sc", "acq_rel", "acquire", "release")
    d.choice("cta", "cluster", "gpu", "gl", "sys")
    return nothing


@decodes("setmaxnreg")
def share_registers(d: Decoding) -> Step:
    d.choice("inc", "dec")
    d.require("sync", "aligned", "u32")
    return Step(nothing, whole_warps=True)
