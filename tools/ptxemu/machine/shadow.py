"""Remembers who last wrote and read each cell of a memory, and raises when two accesses are not ordered."""

from collections.abc import Callable, Sequence

import numpy as np

from ptxemu.errors import Hazard
from ptxemu.machine.order import TIME_SHIFT, Access, Order, Stream, agent_of
from ptxemu.parse import Instruction


class Shadow:
    """`cells` is always two-dimensional, and broadcasts against the columns of an `Access`."""

    def __init__(
        self,
        order: Order,
        listing: Sequence[Instruction],
        size: int,
        place: Callable[[int], str],
        fenced: Stream = Stream.THREADS,
        keeps_reads: bool = True,
    ) -> None:
        self._order, self._listing, self._place = order, listing, place
        self.writes = np.zeros(size, np.int64)
        self._reads = np.zeros((order.warps * len(Stream), size), np.int64) if keeps_reads else None
        self._last_read = np.zeros(order.agents, np.int64)
        self._seen_by_proxy = np.arange(order.agents)
        self._seen_by_proxy[: order.warps] += order.agent(fenced, 0)

    def read(self, cells: np.ndarray, access: Access) -> bool:
        """Records a read, and says whether all that it read had been written."""
        written = self.writes[cells]
        self._follow_writes(cells, written, access, "reads")
        if self._reads is not None:
            self._reads[access.agents, cells] = access.stamps
            self._last_read[access.agents] = access.stamps
        return bool(written.all())

    def write(self, cells: np.ndarray, access: Access, may_clash: np.ndarray | None = None) -> None:
        """Records a write. Where `may_clash` is false it need not follow the last write.

        No proxy fence is asked for: Triton itself lets TMA overwrite ordinary stores after no more than a barrier.
        """
        written, access = self.writes[cells], access._replace(async_proxy=False)
        self._follow_writes(cells, written if may_clash is None else written * may_clash, access, "overwrites")
        self._follow_reads(cells, access)
        self.writes[cells] = access.stamps

    def _follow_writes(self, cells: np.ndarray, written: np.ndarray, access: Access, verb: str) -> None:
        clock = self._order.clock
        agents, times = agent_of(written), written >> TIME_SHIFT
        seen_as = self._seen_by_proxy[agents] if access.async_proxy else agents
        unknown = times > clock.take(access.warps * clock.shape[1] + seen_as)
        if not unknown.any():
            return
        unordered = times > clock[access.warps, agents]
        if unordered.any():
            raise self._race(unordered, cells, written, access, verb, "written")
        why = "no fence.proxy.async follows that write"
        raise self._race(unknown, cells, written, access, verb, "written", why)

    def _follow_reads(self, cells: np.ndarray, access: Access) -> None:
        if self._reads is None:
            return
        clock = self._order.clock
        known_to_all = clock[access.warps.min() : access.warps.max() + 1].min(axis=0)
        for agent in np.flatnonzero(self._last_read >> TIME_SHIFT > known_to_all):
            read = self._reads[agent][cells]
            unordered = read >> TIME_SHIFT > clock[:, agent][access.warps]
            if unordered.any():
                raise self._race(unordered, cells, read, access, "overwrites", "read")

    def _race(
        self,
        found: np.ndarray,
        cells: np.ndarray,
        stamps: np.ndarray,
        access: Access,
        verb: str,
        earlier_verb: str,
        why: str = "",
    ) -> Hazard:
        cell, stamp, warp = (
            int(np.broadcast_to(each, found.shape)[found][0]) for each in (cells, stamps, access.warps)
        )
        pc, who, how_to_wait = self._order.explain(stamp)
        return Hazard(
            f"warp {warp} {verb} {self._place(cell)}, {earlier_verb} by {who} at {self._listing[pc]}: "
            f"{why or how_to_wait}"
        )
