"""Hopper's warpgroup MMA.

The product is computed at once, because ptxas lets a kernel copy an accumulator that is still in flight. Any other use
of it before the wait is a hazard. Each warp's quarter completes by itself: its wait says nothing of the other three.
"""

import re

import numpy as np

from ptxemu.errors import Hazard, Unsupported
from ptxemu.isa import descriptors
from ptxemu.isa.decoding import Decoding, Step, decodes, elements, uniform, whole_warps_in
from ptxemu.isa.warp import a_fragments, accumulator_registers
from ptxemu.machine.block import Block, BusyRegisters
from ptxemu.machine.order import Stream
from ptxemu.machine.registers import WARP, Mask, Register
from ptxemu.machine.shared_memory import CHUNK

_WARPS = 4
_SHAPES = {f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16)}


@decodes("wgmma.mma_async")
def multiply(d: Decoding) -> Step:
    d.require("sync", "aligned", "f32")
    columns, depth = map(int, re.findall(r"[nk](\d+)", d.choice(*_SHAPES)))
    kind = d.choice("tf32") if depth == 8 else d.choice("bf16", "f16")
    d.require(kind)
    in_registers = d.take_operands(6, 7, 8)[1].startswith("{")
    result, a, b, adds, scale_a, scale_b, *flags = d.operands
    if len(flags) != (0 if kind == "tf32" else 2 - in_registers):
        raise Unsupported(f"{len(flags)} transposition flags")
    transpose_a, transpose_b = [False] * (2 - len(flags)) + [bool(d.number(flag)) for flag in flags]
    sign = np.float32(d.number(scale_a) * d.number(scale_b))
    a_rows = [d.source(name, "b32") for name in elements(a)] if in_registers else []
    a_registers = set(d.reads)
    a_descriptors = None if in_registers else d.source(a, "b64")
    b_descriptors, accumulates = d.source(b, "b64"), d.source(adds, "pred")
    accumulator = d.vector(result, written=True)
    results, d.writes = d.writes, set()  # a following wgmma may use the accumulator with no wait
    if accumulator.size != columns // 2:
        raise Unsupported(f"{accumulator.size} accumulator registers for {columns} columns")

    def run_warps(block: Block, warps: np.ndarray) -> None:
        threads = slice(warps[0] * WARP, (warps[-1] + 1) * WARP)
        access = block.access(warps, Stream.WGMMA, async_proxy=True)
        shared = block.shared
        right = descriptors.operand(uniform(b_descriptors[threads], "B"), columns, transpose_b, kind, False)
        block.note_read(shared.shadow.read(shared.cells(right.chunks, CHUNK).reshape(1, -1), access))
        if a_descriptors is None:
            rows = a_fragments(np.array([row[threads] for row in a_rows]), kind)
        else:
            left = descriptors.operand(uniform(a_descriptors[threads], "A"), 64, transpose_a, kind, False)
            cells = shared.cells(left.chunks_by_row(), CHUNK).reshape(_WARPS, -1)[warps % _WARPS]
            block.note_read(shared.shadow.read(cells, access))
            rows = left.values(shared).reshape(_WARPS, 16, -1)[warps % _WARPS]
        values = accumulator_registers(sign * rows @ right.values(shared).T)
        if uniform(accumulates[threads], "whether to accumulate"):
            values = values + accumulator.get(threads).view(np.float32)
        accumulator.put(values.view(np.uint32), threads)

    def run(block: Block, mask: Mask) -> None:
        warps = whole_warps_in(mask)
        if not block.wgmma_fenced[warps].all():
            raise Hazard("no wgmma.fence comes before the first wgmma")
        # One call serves warps that are neighbours in the same warpgroup.
        for neighbours in np.split(warps, np.flatnonzero((np.diff(warps) > 1) | (warps[1:] % _WARPS == 0)) + 1):
            run_warps(block, neighbours)
        groups = {warp: int(block.order.now[block.order.agent(Stream.WGMMA, warp)]) for warp in warps.tolist()}
        last = block.busy[-1] if block.busy else None
        if last is not None and last.groups == groups:
            last.results |= results
            last.sources |= a_registers
        else:
            block.busy.append(BusyRegisters(block.pc, groups, set(results), set(a_registers)))

    return Step(run, whole_warps=True)


@decodes("wgmma.fence")
def fence(d: Decoding) -> Step:
    d.require("sync", "aligned")

    def run(block: Block, mask: Mask) -> None:
        block.wgmma_fenced[whole_warps_in(mask)] = True

    return Step(run, whole_warps=True)


@decodes("wgmma.commit_group")
def commit_group(d: Decoding) -> Step:
    d.require("sync", "aligned")

    def run(block: Block, mask: Mask) -> None:
        for warp in whole_warps_in(mask).tolist():
            block.order.commit(Stream.WGMMA, warp)

    return Step(run, whole_warps=True)


@decodes("wgmma.wait_group")
def wait_group(d: Decoding) -> Step:
    d.require("sync", "aligned")
    left_pending = d.number(d.take_operands(1)[0])

    def run(block: Block, mask: Mask) -> None:
        known = {warp: block.order.wait(Stream.WGMMA, warp, left_pending) for warp in whole_warps_in(mask).tolist()}
        for busy in block.busy:
            busy.groups = {warp: group for warp, group in busy.groups.items() if group > known.get(warp, 0)}
        block.busy[:] = [busy for busy in block.busy if busy.groups]

    return Step(run, whole_warps=True)


def check_busy(block: Block, mask: Mask, reads: set[Register], writes: set[Register], is_move: bool) -> None:
    """Raises if an instruction uses the registers of a wgmma in flight. A copy of a result is in flight with it."""
    for busy in block.busy:
        reads_result = not busy.results.isdisjoint(reads)
        overwrites = not (busy.results.isdisjoint(writes) and busy.sources.isdisjoint(writes))
        if not (reads_result or overwrites) or not any(mask[warp * WARP] for warp in busy.groups):
            continue
        if not is_move:
            raise Hazard(
                f"{'reads' if reads_result else 'overwrites'} a register of the wgmma at {block.listing[busy.pc]}: "
                "no wgmma.wait_group has shown it complete"
            )
        if reads_result:
            busy.results |= writes
        else:
            busy.results -= writes
