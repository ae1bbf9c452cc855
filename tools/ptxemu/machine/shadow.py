"""Remembers who last wrote and read each cell of a memory, and raises when two accesses are not ordered."""

from collections.abc import Callable, Sequence

import numpy as np

from ptxemu.errors import Hazard
from ptxemu.machine.order import TIME_SHIFT, Access, Order, Stream, agent_of
from ptxemu.parse import Instruction

_NO_PROXY_FENCE = "no fence.proxy.async follows that write"
_NO_TENSOR_FENCE = "a tcgen05.fence is missing before or after the synchronisation between them"


class Shadow:
    """`cells` is always two-dimensional, and broadcasts against the columns of an `Access`.

    `place` names a cell. The async proxy sees ordinary stores through the stream `fenced`. With `tensor_fences`, only
    what has come through tcgen05's fences counts as known.
    """

    def __init__(
        self,
        order: Order,
        listing: Sequence[Instruction],
        size: int,
        place: Callable[[int], str],
        *,
        fenced: Stream = Stream.THREADS,
        tensor_fences: bool = False,
        keeps_reads: bool = True,
    ) -> None:
        self._order, self._listing, self._place = order, listing, place
        self._clock = order.tensor_clock if tensor_fences else order.clock
        self._no_fence = _NO_TENSOR_FENCE if tensor_fences else _NO_PROXY_FENCE
        self.writes = np.zeros(size, np.int64)
        self._reads = np.zeros((order.warps * len(Stream), size), np.int64) if keeps_reads else None
        self._last_read = np.zeros(order.agents, np.int64)
        self._seen_by_proxy = np.arange(order.agents)
        self._seen_by_proxy[: order.warps] += order.agent(fenced, 0)

    def read(self, cells: np.ndarray, access: Access) -> bool:
        """Records a read, and says whether all that it read had been written."""
        written = self.writes[cells]
        agents = self._seen_by_proxy[agent_of(written)] if access.async_proxy else agent_of(written)
        self._follow(cells, written, agents, access, "reads {}, written")
        if self._reads is not None:
            self._reads[access.agents, cells] = access.stamps
            self._last_read[access.agents] = access.stamps
        return bool(written.all())

    def write(self, cells: np.ndarray, access: Access, may_clash: np.ndarray | None = None) -> None:
        """Records a write. Where `may_clash` is false it need not follow the last write.

        No proxy fence is asked for: Triton itself lets TMA overwrite ordinary stores after no more than a barrier.
        """
        written = self.writes[cells] if may_clash is None else self.writes[cells] * may_clash
        self._follow(cells, written, agent_of(written), access, "overwrites {}, written")
        if self._reads is not None:
            known_to_all = self._clock[access.warps.min() : access.warps.max() + 1].min(axis=0)
            for agent in np.flatnonzero(self._last_read >> TIME_SHIFT > known_to_all):
                self._follow(cells, self._reads[agent][cells], agent, access, "overwrites {}, read")
        self.writes[cells] = access.stamps

    def _follow(
        self, cells: np.ndarray, earlier: np.ndarray, agents: np.ndarray | np.integer, access: Access, what: str
    ) -> None:
        """Raises unless the access comes after these earlier ones."""
        times = earlier >> TIME_SHIFT
        unfenced = times > self._clock.take(access.warps * self._order.agents + agents)
        if not unfenced.any():
            return
        unordered = times > self._order.clock[access.warps, agent_of(earlier)]
        found = unordered if unordered.any() else unfenced
        cell, stamp, warp = (int(np.broadcast_to(x, found.shape)[found][0]) for x in (cells, earlier, access.warps))
        pc, who, how_to_wait = self._order.explain(stamp)
        why = how_to_wait if unordered.any() else self._no_fence
        raise Hazard(f"warp {warp} {what.format(self._place(cell))} by {who} at {self._listing[pc]}: {why}")
