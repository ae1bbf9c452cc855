"""The two kinds of barrier: the block's numbered ones, and mbarriers in shared memory."""

from dataclasses import dataclass

import numpy as np

from ptxemu.errors import Hazard
from ptxemu.machine.order import Order
from ptxemu.machine.registers import WARP
from ptxemu.parse import Instruction


class NumberedBarriers:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._arrived: dict[int, tuple[int, np.ndarray]] = {}
        self.awaited = np.full(order.warps, -1)  # the barrier at which each warp waits

    def arrive(self, number: int, threads: int, warps: np.ndarray, waits: bool) -> None:
        count, known = self._arrived.pop(number, (0, np.zeros(self._order.agents, np.int64)))
        count, known = count + WARP * len(warps), np.maximum(known, self._order.release(warps))
        if waits:
            self.awaited[warps] = number
        if count > threads:
            raise Hazard(f"{count} threads arrive at barrier {number}, which counts {threads}")
        if count < threads:
            self._arrived[number] = count, known
            return
        released = np.flatnonzero(self.awaited == number)
        self._order.acquire(released, known)
        self.awaited[released] = -1


@dataclass
class _Wait:
    time: int
    instruction: Instruction


class MBarrier:
    """A phase completes when all its arrivals have come and all the bytes that it was told to expect."""

    def __init__(self, count: int, agent: int, order: Order, stamp: int) -> None:
        if not 0 < count < 2**20:
            raise Hazard(f"an mbarrier counts from 1 to 2^20 - 1 arrivals, not {count}")
        self.agent, self.stamp = agent, stamp
        self._order = order
        self._count = self._arrivals_due = count
        self._bytes_due = 0
        self._phase = 0
        self._gathered = np.zeros(order.agents, np.int64)  # what the signals of this phase know
        self._released = self._gathered.copy()  # the same for the last complete phase
        self._waits: dict[int, _Wait] = {}  # each warp's last wait for that phase
        self._loads: list[Instruction] = []  # in flight
        self.signals_due = 0  # from asynchronous work
        self.last_signal = 0  # the time of the phase that the last of those reached

    def __str__(self) -> str:
        return f"phase {self._phase} still needs {self._arrivals_due} arrivals and {self._bytes_due} bytes"

    def expect(self, size: int) -> None:
        self._bytes_due += size

    def arrive(self, count: int, known: np.ndarray) -> None:
        if count > self._arrivals_due:
            raise Hazard(f"{count} arrivals are too many for the mbarrier, whose {self}")
        self._arrivals_due -= count
        self._signal(known)

    def begin_commit(self) -> None:
        self.signals_due += 1

    def end_commit(self, known: np.ndarray) -> None:
        self._asynchronous_signal()
        self.arrive(1, known)

    def begin_load(self, instruction: Instruction) -> None:
        self.signals_due += 1
        self._loads.append(instruction)

    def end_load(self, instruction: Instruction, size: int, known: np.ndarray) -> None:
        self._asynchronous_signal()
        self._loads.remove(instruction)
        self._bytes_due -= size
        self._signal(known)

    def _asynchronous_signal(self) -> None:
        self.signals_due -= 1
        self.last_signal = int(self._order.now[self.agent])

    def _signal(self, known: np.ndarray) -> None:
        self._gathered = np.maximum(self._gathered, known)
        if self._arrivals_due or self._bytes_due:
            return
        if self._loads:
            raise Hazard(f"the mbarrier's phase ends before the load at {self._loads[0]}: too few bytes were expected")
        for warp, wait in self._waits.items():
            if self._gathered[warp] < wait.time:
                raise Hazard(
                    f"phase {self._phase} of the mbarrier can end before warp {warp} has seen the phase before it at "
                    f"{wait.instruction}, and that warp would then wait for ever: no barrier lies between them"
                )
        self._gathered[self.agent] = self._order.now[self.agent]
        self._order.now[self.agent] += 1
        self._released, self._waits = self._gathered.copy(), {}
        self._phase += 1
        self._arrivals_due = self._count

    def has_passed(self, parities: np.ndarray) -> np.ndarray:
        return parities != self._phase % 2

    def observe(self, warps: np.ndarray, instruction: Instruction) -> None:
        """A successful wait."""
        self._order.release(warps)  # so that an earlier release by these warps does not vouch for this wait
        self._order.acquire(warps, self._released)
        for warp in warps.tolist():
            self._waits[warp] = _Wait(int(self._order.now[warp]), instruction)
