"""The mbarrier instructions."""

from collections.abc import Callable, Iterator

import numpy as np

from ptxemu.errors import Hazard, Unsupported
from ptxemu.isa.decoding import Decoding, Run, Step, decodes, warps_in
from ptxemu.machine.barriers import MBarrier
from ptxemu.machine.block import Block
from ptxemu.machine.registers import WARP, Mask


def _address(d: Decoding, operand: str) -> Callable[[], np.ndarray]:
    d.choice("shared", "shared::cta")
    d.require("b64")
    return d.address(operand)


def _by_address(addresses: np.ndarray, mask: Mask) -> Iterator[tuple[int, Mask]]:
    for address in set(addresses[mask].tolist()):
        yield address, mask & (addresses == address)


@decodes("mbarrier.init")
def initialise(d: Decoding) -> Run:
    address, count = d.take_operands(2)
    addresses, counts = _address(d, address), d.source(count, "u32")

    def run(block: Block, mask: Mask) -> None:
        for address, threads in _by_address(addresses(), mask):
            if address in block.mbarriers:
                raise Hazard("initialises an mbarrier that was never invalidated")
            thread = int(threads.argmax())
            access = block.access(thread // WARP)
            block.shared.shadow.write(block.shared.cells(np.array([address]), 8), access)
            agent = block.order.mbarrier_agent(address)
            block.mbarriers[address] = MBarrier(int(counts[thread]), agent, block.order, int(access.stamps[0, 0]))

    return run


@decodes("mbarrier.inval")
def invalidate(d: Decoding) -> Run:
    addresses = _address(d, *d.take_operands(1))

    def run(block: Block, mask: Mask) -> None:
        for address, threads in _by_address(addresses(), mask):
            warps = warps_in(threads)
            barrier = block.mbarrier(address, warps)
            if barrier.signals_due or barrier.last_signal > block.order.clock[warps, barrier.agent].min():
                raise Hazard("invalidates an mbarrier that asynchronous work may yet signal")
            block.shared.shadow.write(block.shared.cells(np.array([address]), 8), block.access(warps[0]))
            del block.mbarriers[address]

    return run


@decodes("mbarrier.arrive")
def arrive(d: Decoding) -> Run:
    expects = d.option("expect_tx")
    d.option("release")
    d.option("cta")
    state, address, *amount = d.take_operands(2, 3)
    if state != "_":
        raise Unsupported("an arrival that returns the mbarrier's state")
    addresses, amounts = _address(d, address), d.source(amount[0] if amount else "1", "u32")

    def run(block: Block, mask: Mask) -> None:
        for address, threads in _by_address(addresses(), mask):
            warps, total = warps_in(threads), int(amounts[threads].sum())
            barrier = block.mbarrier(address, warps)
            if expects:
                barrier.expect(total)
            barrier.arrive(int(threads.sum()) if expects else total, block.order.release(warps))

    return run


@decodes("mbarrier.try_wait")
def wait(d: Decoding) -> Step:
    """The hardware may give up and return false, for the kernel to try again. Here the first try waits it out."""
    d.require("parity")
    d.option("acquire")
    d.option("cta")
    result, address, parity = d.take_operands(3, 4)[:3]
    target, addresses, parities = d.target(result, "pred"), _address(d, address), d.source(parity, "u32")

    def held(block: Block, mask: Mask) -> Mask:
        waiting = np.zeros_like(mask)
        for address, threads in _by_address(addresses(), mask):
            if barrier := block.mbarriers.get(address):
                early = threads & ~barrier.has_passed(parities & 1)
                if early.any():
                    block.awaited.add(barrier)
                    waiting |= early
        return waiting

    def run(block: Block, mask: Mask) -> None:
        for address, threads in _by_address(addresses(), mask):
            warps = warps_in(threads)
            block.mbarrier(address, warps).observe(warps, block.instruction)
        target[mask] = True

    return Step(run, held=held)
