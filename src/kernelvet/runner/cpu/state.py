"""What the interpreter keeps for the length of one probe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kernelvet.runner.signals import CannotJudge

MAX_STRAYS = 4


@dataclass(frozen=True)
class Stray:
    """Accesses outside the storage that a pointer derives from."""

    kernel: str
    write: bool
    argument: str
    offset: int  # of the first such access, in elements from the argument's data_ptr
    count: int

    def describe(self) -> str:
        verb = "writes" if self.write else "reads"
        return f"{verb} outside {self.argument} (at element {self.offset:,} of it) in {self.kernel}"


class Interpreter:
    """The work done and the faults seen since `begin`."""

    def __init__(self, uninstall: Callable[[], None]) -> None:
        self.uninstall = uninstall
        self.begin(budget=2**63, compile=False)

    def begin(self, budget: int, compile: bool) -> None:
        """Starts a probe that may take `budget` units of work, each roughly a nanosecond.

        With `compile`, every kernel is also compiled for the target GPU before it is executed.
        """
        self.budget = budget
        self.compile = compile
        self.work = 0
        self.stray: list[Stray] = []
        self.gave_up: str | None = None
        self.only_compiled: list[Any] = []  # kernels that cannot be interpreted, but can be read

    def record(self, stray: Stray) -> None:
        for index, seen in enumerate(self.stray):
            if (seen.kernel, seen.write, seen.argument) == (stray.kernel, stray.write, stray.argument):
                self.stray[index] = replace(seen, count=seen.count + stray.count)
                return
        # Reads and writes are capped apart, so that many reads cannot hide a write.
        if sum(seen.write == stray.write for seen in self.stray) < MAX_STRAYS:
            self.stray.append(stray)


def cannot_run(what: str) -> CannotJudge:
    return CannotJudge(f"the CPU interpreter cannot run {what}")
