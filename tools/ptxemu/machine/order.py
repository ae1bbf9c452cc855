"""Happens-before, kept as one vector clock for each warp.

Every access to memory is made by an agent at a time of that agent's. The agents are each warp's own loads and stores,
each of its streams of asynchronous work, and each mbarrier, which stands for the TMA loads that signal it.
`clock[warp, agent]` is the latest time up to which the warp knows that agent's accesses to be complete.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ptxemu.errors import Unsupported

_MAX_MBARRIERS = 96
AGENT_SHIFT, TIME_SHIFT = 20, 32  # a stamp packs, from its low end: the instruction's index, the agent, the time


class Stream(IntEnum):
    THREADS = 0
    FENCED_SHARED = 1  # no accesses of its own: how much of THREADS a proxy fence has shown to the async proxy
    FENCED_GLOBAL = 2
    WGMMA = 3
    MMA = 4
    TMEM_LOAD = 5
    TMEM_STORE = 6
    BULK_READ = 7
    BULK_WRITE = 8
    HANDED_LOAD = 9  # no accesses either: how much of TMEM_LOAD a tcgen05.fence::before_thread_sync has followed
    HANDED_STORE = 10


_HANDED = {Stream.TMEM_LOAD: Stream.HANDED_LOAD, Stream.TMEM_STORE: Stream.HANDED_STORE}
_HOW_TO_WAIT = {
    Stream.THREADS: "no barrier lies between them",
    Stream.WGMMA: "no wgmma.wait_group (and then, between warps, a barrier) has shown it complete",
    Stream.MMA: "no tcgen05.commit with a wait on its mbarrier has shown it complete",
    Stream.TMEM_LOAD: "no tcgen05.wait::ld (and then, between warps, a barrier) has shown it complete",
    Stream.TMEM_STORE: "no tcgen05.wait::st (and then, between warps, a barrier) has shown it complete",
    Stream.BULK_READ: "no cp.async.bulk.wait_group (and then, between warps, a barrier) has shown it complete",
    Stream.BULK_WRITE: "no cp.async.bulk.wait_group without .read has shown it complete",
}


class Access(NamedTuple):
    """Who makes an access. The arrays are columns, with one row for each row of the cells that are accessed."""

    warps: np.ndarray
    agents: np.ndarray
    stamps: np.ndarray
    async_proxy: bool


def agent_of(stamps: np.ndarray) -> np.ndarray:
    return (stamps & (2**TIME_SHIFT - 1)) >> AGENT_SHIFT


class Order:
    def __init__(self, warps: int) -> None:
        self.warps = warps
        self.agents = warps * len(Stream) + _MAX_MBARRIERS
        self.now = np.ones(self.agents, np.int64)
        self.latest = np.zeros(self.agents, np.int64)  # the stamp of each agent's last access
        self.clock = np.zeros((warps, self.agents), np.int64)
        np.fill_diagonal(self.clock, 1)
        self.tensor_clock = np.zeros_like(self.clock)  # the part of `clock` that has come through tcgen05's two fences
        self._mbarriers: dict[int, int] = {}

    def agent(self, stream: Stream, warp: int) -> int:
        return stream * self.warps + warp

    def agents_of(self, stream: Stream) -> slice:
        return slice(stream * self.warps, (stream + 1) * self.warps)

    def mbarrier_agent(self, address: int) -> int:
        number = self._mbarriers.setdefault(address, len(self._mbarriers))
        if number >= _MAX_MBARRIERS:
            raise Unsupported(f"more than {_MAX_MBARRIERS} mbarriers")
        return len(Stream) * self.warps + number

    def access(self, stream: Stream, warps: np.ndarray | int, pc: int, async_proxy: bool = False) -> Access:
        column = np.reshape(warps, (-1, 1))
        return self._stamped(column, column + stream * self.warps, pc, async_proxy)

    def tma_load(self, mbarrier_agent: int, warp: int, pc: int) -> Access:
        return self._stamped(np.array([[warp]]), np.array([[mbarrier_agent]]), pc, async_proxy=True)

    def _stamped(self, warps: np.ndarray, agents: np.ndarray, pc: int, async_proxy: bool) -> Access:
        stamps = self.now[agents] << TIME_SHIFT | agents << AGENT_SHIFT | pc
        self.latest[agents] = stamps
        return Access(warps, agents, stamps, async_proxy)

    def release(self, warps: np.ndarray) -> np.ndarray:
        """What these warps know between them. Whatever they do next is no part of it."""
        known = self.clock[warps].max(axis=0)
        self._tick(warps)
        return known

    def acquire(self, warps: np.ndarray, known: np.ndarray) -> None:
        self.clock[warps] = np.maximum(self.clock[warps], known)

    def fence(self, warps: np.ndarray, fenced: Stream) -> None:
        self.clock[warps, self.agents_of(fenced)] = self.clock[warps, self.agents_of(Stream.THREADS)]
        self._tick(warps)

    def fence_before_sync(self, warps: np.ndarray) -> None:
        for stream, handed in _HANDED.items():
            self.clock[warps, self.agents_of(handed)] = self.clock[warps, self.agents_of(stream)]

    def fence_after_sync(self, warps: np.ndarray) -> None:
        """An MMA needs no fence before the synchronisation: its commit is one."""
        for stream, handed in (_HANDED | {Stream.MMA: Stream.MMA}).items():
            seen = warps, self.agents_of(stream)
            self.tensor_clock[seen] = np.maximum(self.tensor_clock[seen], self.clock[warps, self.agents_of(handed)])

    def _tick(self, warps: np.ndarray) -> None:
        self.now[warps] += 1
        self.clock[warps, warps] = self.now[warps]

    def commit(self, stream: Stream, warp: int) -> int:
        """Closes a group of asynchronous work, and gives its time."""
        agent = self.agent(stream, warp)
        self.now[agent] += 1
        return int(self.now[agent]) - 1

    def wait(self, stream: Stream, warp: int, left_pending: int = 0) -> int:
        """Lets the warp know all but the newest of its closed groups complete, and gives the last known time."""
        agent = self.agent(stream, warp)
        self.clock[warp, agent] = max(self.clock[warp, agent], self.now[agent] - 1 - left_pending)
        self.tensor_clock[warp, agent] = self.clock[warp, agent]
        return int(self.clock[warp, agent])

    def explain(self, stamp: int) -> tuple[int, str, str]:
        """An access's instruction index, who made it, and what would have ordered a later access after it."""
        pc = stamp % 2**AGENT_SHIFT
        stream, warp = divmod(stamp % 2**TIME_SHIFT >> AGENT_SHIFT, self.warps)
        if stream >= len(Stream):
            return pc, "TMA", "no wait for its phase of the mbarrier has shown it complete"
        return pc, f"warp {warp}", _HOW_TO_WAIT[Stream(stream)]
