"""Everything that the instructions of one thread block act on."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ptxemu.errors import Hazard
from ptxemu.machine.barriers import MBarrier, NumberedBarriers
from ptxemu.machine.global_memory import GlobalMemory
from ptxemu.machine.order import TIME_SHIFT, Access, Order, Stream
from ptxemu.machine.parameters import Parameters
from ptxemu.machine.registers import WARP, Register
from ptxemu.machine.shared_memory import BASE, SharedMemory
from ptxemu.machine.tensor_memory import TensorMemory
from ptxemu.parse import Instruction


@dataclass
class Work:
    """An asynchronous operation that has been issued and has not yet taken effect."""

    pc: int
    finish: Callable[[], None]
    signals: MBarrier | None = None
    group: int = 0


@dataclass
class BusyRegisters:
    """Registers that belong to a wgmma until these warps have waited for it."""

    pc: int
    groups: dict[int, int]  # the time of its group, in each warp that has yet to wait
    results: set[Register]
    sources: set[Register]


class Block:
    def __init__(
        self,
        threads: int,
        listing: Sequence[Instruction],
        parameters: Parameters,
        memory: GlobalMemory,
        shared_bytes: int,
        shared_grain: int,
    ) -> None:
        self.threads, self.listing, self.parameters, self.memory = threads, listing, parameters, memory
        self.pc = 0
        self.order = Order(threads // WARP)
        self.shared = SharedMemory(shared_bytes, shared_grain, self.order, listing)
        self.barriers = NumberedBarriers(self.order)
        self.mbarriers: dict[int, MBarrier] = {}
        self.awaited: set[MBarrier] = set()
        self.queues: dict[Hashable, deque[Work]] = defaultdict(deque)  # the work in one queue finishes in order
        self.busy: list[BusyRegisters] = []
        self.wgmma_fenced = np.zeros(self.order.warps, bool)
        self._unwritten_read: int | None = None

    @cached_property
    def tensor(self) -> TensorMemory:
        return TensorMemory(self.order, self.listing)

    @property
    def instruction(self) -> Instruction:
        return self.listing[self.pc]

    def access(self, warps: np.ndarray | int, stream: Stream = Stream.THREADS, async_proxy: bool = False) -> Access:
        return self.order.access(stream, warps, self.pc, async_proxy)

    def note_read(self, all_written: bool) -> None:
        """Memory that was never written holds NaNs. Reading it is an error only if one reaches a result."""
        if not all_written and self._unwritten_read is None:
            self._unwritten_read = self.pc

    def mbarrier(self, address: int, warps: np.ndarray) -> MBarrier:
        """The mbarrier that these warps use, which they must know to be initialised."""
        cells = self.shared.cells(np.array([address]), 8)
        if address not in self.mbarriers:
            raise Hazard(f"there is no initialised mbarrier at byte {address - BASE} of shared memory")
        self.shared.shadow.read(cells, self.access(warps))
        stamps = self.shared.shadow.writes[cells]
        overwritten = stamps[stamps != self.mbarriers[address].stamp]
        if overwritten.size:
            raise Hazard(f"the mbarrier was overwritten at {self.listing[self.order.explain(int(overwritten[0]))[0]]}")
        return self.mbarriers[address]

    def finish(self, queue: Hashable) -> None:
        """Lets the oldest work in a queue take effect. A hazard in it is charged to the instruction that issued it."""
        work = self.queues[queue].popleft()
        if not self.queues[queue]:
            del self.queues[queue]
        running, self.pc = self.pc, work.pc
        work.finish()
        self.pc = running

    def finish_groups(self, queue: Hashable, newest: int) -> None:
        while queue in self.queues and self.queues[queue][0].group <= newest:
            self.finish(queue)

    def check_exit(self) -> None:
        """The block's memories go to another block at once, so nothing may still be using them."""
        order = self.order
        unfinished = order.latest >> TIME_SHIFT > order.clock.max(axis=0)
        unfinished[order.agents_of(Stream.BULK_WRITE)] = False
        if unfinished.any():
            self.pc, _, why = order.explain(int(order.latest[unfinished][0]))
            raise Hazard(f"the block can exit while this is in flight: {why}")
        while self.queues:
            self.finish(next(iter(self.queues)))
        if "tensor" in vars(self):
            for columns, instruction in self.tensor.allocations.values():
                raise Hazard(f"the {columns} columns of tensor memory allocated at {instruction} are never freed")
        if self._unwritten_read is not None and (place := self.memory.written_nan()):
            self.pc = self._unwritten_read
            raise Hazard(f"reads memory that was never written, and {place} comes out NaN")
