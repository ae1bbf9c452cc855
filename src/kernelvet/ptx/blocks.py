"""A function's control-flow graph."""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelvet.ptx.syntax import Instruction


@dataclass(eq=False)
class Block:
    start: int
    end: int  # one past its last instruction
    predecessors: list[Block] = field(default_factory=list, repr=False)
    jumps: list[Block] = field(default_factory=list, repr=False)  # where its last instruction leads, if it runs
    following: Block | None = field(default=None, repr=False)  # where control goes if it does not jump
    transfer: Instruction | None = None  # its last instruction, if that is a branch, a return or a trap


def _aborts(instruction: Instruction) -> bool:
    return instruction.opcode == "trap" or (
        instruction.opcode.startswith("call") and "__assertfail" in instruction.text
    )


class Graph:
    """`exit` is an empty block after the last instruction. A trap leads nowhere: an aborted kernel owes nothing."""

    def __init__(self, instructions: list[Instruction]) -> None:
        count = len(instructions)
        transfers = {
            i.index: i for i in instructions if i.opcode.startswith(("bra", "brx", "ret", "exit")) or _aborts(i)
        }
        starts = {0, count, *(index + 1 for index in transfers)}
        starts.update(target for transfer in transfers.values() for target in transfer.targets)
        ordered = sorted(starts)
        self.blocks = [Block(start, end) for start, end in zip(ordered, [*ordered[1:], count])]
        self.entry, self.exit = self.blocks[0], self.blocks[-1]
        self.block_at = [block for block in self.blocks for _ in range(block.start, block.end)] + [self.exit]
        for block in self.blocks[:-1]:
            transfer = block.transfer = transfers.get(block.end - 1)
            if transfer is None or transfer.guard:
                block.following = self.block_at[block.end]
                block.following.predecessors.append(block)
            if transfer:
                returns = transfer.opcode.startswith(("ret", "exit"))
                block.jumps = [self.exit] if returns else [self.block_at[target] for target in transfer.targets]
            for target in dict.fromkeys(block.jumps):
                target.predecessors.append(block)


class TooTangled(Exception):
    """The analysis of one function has taken more steps than any real kernel needs."""


class Budget:
    """Counts steps, not seconds, so that the same text always gets the same answer."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooTangled
