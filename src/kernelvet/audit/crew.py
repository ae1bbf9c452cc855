"""What the dispatcher needs of workers, on this machine or on a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from kernelvet.audit.item import Item, Settings
from kernelvet.audit.row import Row

JUDGING = "kernelvet.audit.judging"


class Lost(Exception):
    """The worker ended, or fell silent, over this kernel."""


class Unavailable(Exception):
    """The worker does not start, or went away through no doing of the kernel's."""


class Worker(Protocol):
    """Its methods block, but for `interrupt`. After that, or either exception, it must be started again."""

    place: str  # Workers of one place share a GPU's memory.
    remark: str  # what its confinement lacks, once it has started

    def start(self) -> None: ...

    def judge(self, item: Item, earlier: Row | None, alone: bool) -> Row | None:
        """None if the GPU was too crowded."""

    def rest(self) -> None:
        """End the process, which frees its GPU memory."""

    def interrupt(self) -> None:
        """Have the process ended, and with it the `judge` that another thread is in."""


class Crew(Protocol):
    def has_gpu(self) -> bool: ...

    def workers(self, settings: Settings, jobs: int | None, readable: Sequence[str]) -> Sequence[Worker]: ...

    def close(self) -> None:
        """End every worker, and with it any call that another thread is in."""
