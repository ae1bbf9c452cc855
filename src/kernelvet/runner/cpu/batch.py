"""The programs that run in lockstep, and the blocks of bound operations that they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kernelvet.runner.cpu.formats import Array
from kernelvet.runner.cpu.memory import Memory
from kernelvet.runner.cpu.ttir import Op
from kernelvet.runner.signals import TooSlow

OP_COST = 1500


@dataclass
class Batch:
    kernel: str
    grid: tuple[int, int, int]
    memory: Memory
    allowance: int
    programs: range = range(0)  # x varies fastest
    active: Array | None = None  # the programs on the current path, if not all are
    work: float = 0
    open_whiles: int = 0

    def expect(self, more: float) -> None:
        """Gives up if the work still to come would not fit. A while loop may be endless, so it is left to hang."""
        if self.work + more > self.allowance and not self.open_whiles:
            raise TooSlow(f"{self.kernel} is too much work for the CPU interpreter at this size")

    def live(self, mask: Array | None, ndim: int) -> Array | None:
        """The lanes that an access touches, or None for all."""
        if self.active is None:
            return mask
        active = self.active.reshape(-1, *(1,) * (ndim - 1))
        return active if mask is None else active & mask

    def narrowed(self, condition: Array) -> Array:
        return condition if self.active is None else self.active & condition

    def enter(self, mask: Array) -> bool:
        """Makes `mask` the active programs, unless there are none."""
        count = np.count_nonzero(mask)
        if count:
            self.active = None if count == mask.size else mask
        return bool(count)


Values = dict[str, Array]
Step = Callable[[Values, Batch], None]
Region = Callable[[Values, Batch, Sequence[Array]], list[Array]]


@dataclass
class Body:
    """A block, ready to run."""

    arguments: list[str]
    steps: list[tuple[Step, list[str]]]  # each with the values that are dead after it
    exit: Op

    def __call__(self, values: Values, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        values.update(zip(self.arguments, arguments))
        for step, dead in self.steps:
            step(values, batch)
            for name in dead:  # so that the next result reuses memory that is still in cache
                del values[name]
        batch.work += OP_COST * (len(self.steps) + 1)
        return [values[name] for name in self.exit.operands]
