"""Allocating and freeing tensor memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kernelvet.hardware import TENSOR_MEMORY_COLUMNS
from kernelvet.ptx.blocks import Block
from kernelvet.ptx.flow import Flow, between, first_thread
from kernelvet.ptx.rules import Fault
from kernelvet.ptx.syntax import Instruction
from kernelvet.ptx.values import WARP

ALLOC, DEALLOC, RELINQUISH = "tcgen05.alloc", "tcgen05.dealloc", "tcgen05.relinquish_alloc_permit"
_SIGNALS = ("bar", "mbarrier.", "atom", "red.", "st.volatile", "st.release", "st.relaxed", "st.async", "membar")
_SIZES = (32, 64, 128, 256, 512)


def check(flow: Flow) -> Iterator[Fault]:
    for instruction in flow.find(ALLOC, DEALLOC):
        columns = flow.constant(instruction, 1)
        if columns is not None and columns not in _SIZES:
            message = f"{instruction.name} of {columns} columns; it must be 32, 64, 128, 256 or 512"
            yield Fault("alloc-size", instruction, message)


def check_kernel(flow: Flow) -> Iterator[Fault]:
    allocations, frees = flow.find(ALLOC), flow.find(DEALLOC)
    for allocation in allocations:
        yield from _by_several_warps(flow, allocation)
    if not allocations:
        for instruction in flow.find(DEALLOC, "tcgen05.mma", "tcgen05.ld", "tcgen05.st", "tcgen05.cp")[:1]:
            yield Fault("alloc-missing", instruction, f"{instruction.name} uses tensor memory, and none is allocated")
    elif not frees and flow.walk(allocations[0].index + 1, flow.runners(allocations[0]), []).exits:
        yield Fault("alloc-leak", allocations[0], "tensor memory is allocated here and never freed by tcgen05.dealloc")
    yield from _freed_under_others(flow)
    for thread in sorted({first_thread(flow.runners(allocation)) for allocation in allocations}):
        ledger = _Ledger(flow, thread)
        yield from ledger.late_allocations()
        if frees and ledger.is_whole:
            yield from ledger.wrong_totals()
            yield from ledger.leaks()


def _by_several_warps(flow: Flow, allocation: Instruction) -> Iterator[Fault]:
    walk = flow.walk(0, flow.launched(allocation), [allocation])
    certain = walk.stops.get(allocation, 0) & ~walk.exits
    warps = sum(certain >> thread & 1 for thread in range(0, flow.function.most_threads, WARP))
    if warps > 1 and flow.read(allocation.operand(0), allocation).single() is not None:
        message = f"{warps} warps each allocate, and write their addresses to one place; a single warp must do it"
        yield Fault("alloc-warps", allocation, message)


def _freed_under_others(flow: Flow) -> Iterator[Fault]:
    """A warp that signals nothing after its last access cannot be waited for by the warp that frees."""
    frees = flow.find(DEALLOC)
    for access in flow.find("tcgen05.ld", "tcgen05.st") if frees else ():
        walk = flow.walk(access.index + 1, flow.launched(access), flow.find(*_SIGNALS))
        unheard = walk.exits
        for threads in (*walk.stops.values(), *map(flow.runners, frees)):
            unheard &= ~threads
        if unheard:
            warp = first_thread(unheard) // WARP
            message = f"no barrier lies between warp {warp}'s {access.name} at line {access.line} and this dealloc"
            yield Fault("dealloc-barrier", frees[-1], message)
            return


class _State(NamedTuple):
    held: int = 0  # columns
    latest: int = TENSOR_MEMORY_COLUMNS  # the size of the latest allocation
    relinquished: bool = False


class _Ledger:
    """Every state in which one thread might come to each instruction. A fault counts only if it holds in them all."""

    def __init__(self, flow: Flow, thread: int) -> None:
        self.flow, self.thread = flow, 1 << thread
        names = (ALLOC, DEALLOC, RELINQUISH)
        self.events = [i for i in flow.find(*names) if i.name in names and flow.runners(i) & self.thread]
        self.allocations = [event for event in self.events if event.name == ALLOC]
        self.frees = [event for event in self.events if event.name == DEALLOC]
        self.sizes = {event: flow.constant(event, 1) or 0 for event in self.allocations + self.frees}
        self.before: dict[Instruction, set[_State]] = defaultdict(set)
        self.leaving: dict[Block, set[_State]] = defaultdict(set)
        self._explore()

    @property
    def is_whole(self) -> bool:
        """Whether the sizes are known, and no other warp might allocate or free in this one's place."""
        return (
            len(self.sizes) == len(self.flow.find(ALLOC, DEALLOC))
            and all(size in _SIZES for size in self.sizes.values())
            and len({self.flow.runners(event) for event in self.sizes}) == 1
            and all(any(self.flow.leads(a, free) & self.thread for a in self.allocations) for free in self.frees)
        )

    def _explore(self) -> None:
        waiting = [(self.flow.graph.entry, _State())]
        seen = set(waiting)
        while waiting:
            block, state = waiting.pop()
            states = {state}
            for event in between(self.events, block.start, block.end):
                self.flow.budget.spend(len(states))
                self.before[event] |= states
                skipped = states if self.flow.guard(event)[1] & self.thread else set()
                states = skipped | {self._after(event, state) for state in states}
            self.leaving[block] |= states
            steps = {(target, state) for target in self.flow.successors(block, self.thread) for state in states}
            self.flow.budget.spend(len(steps))
            waiting += steps - seen
            seen |= steps

    def _after(self, event: Instruction, state: _State) -> _State:
        if event.name == RELINQUISH:
            return state._replace(relinquished=True)
        size = self.sizes[event] if self.sizes[event] in _SIZES else 0
        if event.name == DEALLOC:
            return state._replace(held=max(0, state.held - size))
        return state._replace(held=min(state.held + size, 2 * TENSOR_MEMORY_COLUMNS), latest=size)

    def late_allocations(self) -> Iterator[Fault]:
        late = [a for a in self.allocations if all(state.relinquished for state in self.before[a])]
        can_allocate = self._leading_to(self.allocations)
        for block, states in self.leaving.items():
            if all(state.relinquished for state in states):
                # A loop's second turn: its first comes to the same allocation with the permit.
                for target in self.flow.successors(block, self.thread):
                    if target.start <= block.start and target in can_allocate:
                        walk = self.flow.walk(target.start, self.thread, self.allocations)
                        late += [] if walk.exits else walk.stops
        for allocation in late:
            message = "tcgen05.alloc runs after tcgen05.relinquish_alloc_permit has given up the right to allocate"
            yield Fault("alloc-after-relinquish", allocation, message)

    def wrong_totals(self) -> Iterator[Fault]:
        for allocation in self.allocations:
            size, states = self.sizes[allocation], self.before[allocation]
            if (held := min(state.held for state in states)) + size > TENSOR_MEMORY_COLUMNS:
                message = f"{size} columns on top of {held} exceed the {TENSOR_MEMORY_COLUMNS} that exist"
                yield Fault("alloc-total", allocation, f"{message}, so this waits for ever")
            if (latest := max(state.latest for state in states)) < size:
                message = f"{size} columns are allocated after {latest}; no allocation may be larger than the last"
                yield Fault("alloc-order", allocation, message)
        for free in self.frees:
            if (held := max(state.held for state in self.before[free])) < self.sizes[free]:
                yield Fault("dealloc-excess", free, f"{self.sizes[free]} columns are freed where {held} are allocated")

    def leaks(self) -> Iterator[Fault]:
        """Looks for a place at which columns are certainly held, and past which nothing can free them."""
        graph = self.flow.graph
        can_free = self._leading_to(self.frees)
        doomed = self.flow.leading_to([graph.exit], self.thread) - can_free
        for block in graph.blocks:
            held = min((state.held for state in self.leaving.get(block, ())), default=0)
            if held and block in can_free and doomed.intersection(self.flow.successors(block, self.thread)):
                message = f"from here the kernel can exit with {held} columns of tensor memory not freed"
                yield Fault("alloc-leak", self.flow.function.instructions[block.end - 1], message)
                return

    def _leading_to(self, events: list[Instruction]) -> set[Block]:
        return self.flow.leading_to([self.flow.graph.block_at[event.index] for event in events], self.thread)
