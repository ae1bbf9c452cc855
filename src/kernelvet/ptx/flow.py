"""Which threads can take which paths through a function. A set of threads is an int with one bit for each."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from kernelvet.ptx.bits import Bits
from kernelvet.ptx.blocks import Block, Budget, Graph
from kernelvet.ptx.syntax import Function, Instruction
from kernelvet.ptx.values import WARP, Values

WHOLE_WARP = 2**WARP - 1
_MOST_STEPS = 2_000_000


def first_thread(threads: int) -> int:
    return (threads & -threads).bit_length() - 1


@dataclass
class Walk:
    """Where threads come to a stop, over all the paths that they might take from one place."""

    stops: dict[Instruction, int] = field(default_factory=dict)
    exits: int = 0


class Flow:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.graph = Graph(function.instructions)
        self.budget = Budget(_MOST_STEPS)
        self.read = Values(function, self.graph, self.budget).read
        self.everyone: int = 2**function.most_threads - 1
        self._guards: dict[Instruction, tuple[int, int]] = {}
        self._edges: dict[Block, list[tuple[Block, int]]] = {}
        self._onward: dict[Block, dict[Block, int]] = {}
        self._found: dict[tuple[str, ...], list[Instruction]] = {}
        self._arrivals = self._spread([(self.graph.entry, self.everyone)])

    def find(self, *prefixes: str) -> list[Instruction]:
        """The instructions with these opcodes that some thread might run."""
        if prefixes not in self._found:
            named = (i for i in self.function.instructions if i.opcode.startswith(prefixes))
            self._found[prefixes] = [instruction for instruction in named if self.runners(instruction)]
        return self._found[prefixes]

    def threads(self, condition: np.ndarray) -> int:
        if len(condition) == 1:
            return self.everyone if condition[0] else 0
        return int.from_bytes(np.packbits(condition, bitorder="little").tobytes(), "little")

    def members(self, threads: int) -> np.ndarray:
        """The inverse of `threads`."""
        count = self.function.most_threads
        packed = np.frombuffer(threads.to_bytes(-(-count // 8), "little"), np.uint8)
        return np.unpackbits(packed, count=count, bitorder="little").astype(bool)

    def seen_by(self, value: Bits, thread: int) -> Bits:
        return value if len(value.value) == 1 else Bits(*(part[thread : thread + 1] for part in value))

    def constant(self, instruction: Instruction, position: int) -> int | None:
        """An operand, as the first thread to run the instruction sees it."""
        value = self.read(instruction.operand(position), instruction).field(0, 32)
        return self.seen_by(value, first_thread(self.runners(instruction))).single()

    def guard(self, instruction: Instruction) -> tuple[int, int]:
        """The threads for which its predicate might hold, and those for which it might not."""
        if not instruction.guard:
            return self.everyone, 0
        if instruction not in self._guards:
            value, known = self.read(instruction.guard, instruction)
            true, unknown = self.threads(value & 1 == 1), self.threads(known & 1 == 0)
            self._guards[instruction] = true | unknown, self.everyone & ~true
        return self._guards[instruction]

    def runners(self, instruction: Instruction) -> int:
        """The threads that might run it."""
        arriving = self._arrivals.get(self.graph.block_at[instruction.index], 0)
        return arriving and arriving & self.guard(instruction)[0]

    def launched(self, instruction: Instruction) -> int:
        """Its runners, or only their first warp if the launch decides how many threads there are."""
        threads = self.runners(instruction)
        return threads if self.function.block else threads & WHOLE_WARP << first_thread(threads) // WARP * WARP

    def edges(self, block: Block) -> list[tuple[Block, int]]:
        """Each successor, with the threads that might go there."""
        if block not in self._edges:
            jumping, passing = self.guard(block.transfer) if block.transfer else (0, self.everyone)
            edges = [(target, jumping) for target in block.jumps]
            if block.transfer and block.transfer.parts[0] == "brx":
                value, known = self.read(block.transfer.operand(0), block.transfer).field(0, 32)
                self.budget.spend(10 * len(edges))
                chosen = (self.threads(known & np.uint64(number) == value) for number in range(len(edges)))
                edges = [(target, jumping & threads) for target, threads in zip(block.jumps, chosen)]
            self._edges[block] = [*edges, (block.following, passing)] if block.following else edges
        return self._edges[block]

    def _spread(
        self, seeds: list[tuple[Block, int]], through: Callable[[Block, int], int] = lambda _, threads: threads
    ) -> dict[Block, int]:
        """The threads that get to each block. `through` says which of those that enter a block come out of it."""
        arrived: dict[Block, int] = defaultdict(int)
        pending: dict[int, int] = {}
        order: list[int] = []  # Earliest first, so that threads that part for a while go on together.

        def send(block: Block, threads: int) -> None:
            self.budget.spend()
            if new := threads & ~arrived[block]:
                arrived[block] |= new
                if block.start not in pending:
                    heapq.heappush(order, block.start)
                pending[block.start] = pending.get(block.start, 0) | new

        for seed in seeds:
            send(*seed)
        while order:
            block = self.graph.block_at[heapq.heappop(order)]
            if threads := through(block, pending.pop(block.start)):
                for target, allowed in self.edges(block):
                    send(target, threads & allowed)
        return arrived

    def onward(self, block: Block) -> dict[Block, int]:
        """The threads that might get to each block after leaving this one."""
        if block not in self._onward:
            self._onward[block] = self._spread(self.edges(block))
        return self._onward[block]

    def leading_to(self, goals: list[Block], threads: int) -> set[Block]:
        """The goals, and the blocks from which these threads might get to one."""
        found, waiting = set(goals), list(goals)
        while waiting:
            block = waiting.pop()
            for earlier in block.predecessors:
                self.budget.spend(1 + len(earlier.jumps))
                if earlier not in found and block in self.successors(earlier, threads):
                    found.add(earlier)
                    waiting.append(earlier)
        return found

    def successors(self, block: Block, threads: int) -> list[Block]:
        return [target for target, allowed in self.edges(block) if allowed & threads]

    def leads(self, first: Instruction, second: Instruction) -> int:
        """The threads that might run `first`, and later `second`."""
        threads = self.runners(first) & self.runners(second)
        here, there = self.graph.block_at[first.index], self.graph.block_at[second.index]
        if not threads or (here is there and first.index < second.index):
            return threads
        return threads & self.onward(here).get(there, 0)

    def walk(
        self, start: int, threads: int, stops: list[Instruction], affected: Callable[[Instruction], int] | None = None
    ) -> Walk:
        """Follows threads from the instruction numbered `start` to the first of `stops` that each runs.

        `stops` is in program order. With `affected`, a stop holds only the threads that this returns for it.
        """
        walk = Walk()

        def cross(begin: int, end: int, moving: int) -> int:
            for stop in between(stops, begin, end):
                self.budget.spend()
                running, skipping = self.guard(stop)
                if moving & running and (held := moving & running & (affected(stop) if affected else -1)):
                    walk.stops[stop] = walk.stops.get(stop, 0) | held
                    moving &= ~held | skipping
                if not moving:
                    break
            return moving

        block = self.graph.block_at[start]
        if start == block.start:
            seeds = [(block, threads)]
        else:
            moving = cross(start, block.end, threads)
            seeds = [(target, moving & allowed) for target, allowed in self.edges(block)]
        arrived = self._spread(seeds, lambda block, moving: cross(block.start, block.end, moving))
        walk.exits = arrived.get(self.graph.exit, 0)
        return walk


def between(instructions: list[Instruction], begin: int, end: int) -> Iterator[Instruction]:
    position = bisect.bisect_left(instructions, begin, key=lambda instruction: instruction.index)
    while position < len(instructions) and instructions[position].index < end:
        yield instructions[position]
        position += 1
