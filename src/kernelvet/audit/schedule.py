"""Which kernel a worker gets next. It keeps the oracle's results for its last reference, so it stays with that one."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from kernelvet.audit.item import Item, digest

MOST_ITEMS = 4096
MOST_CHARACTERS = 2**27


@dataclass(eq=False)
class Job:
    item: Item
    seconds: float = math.inf  # that one worker may spend on it
    started: Callable[[], None] | None = None  # called whenever a worker takes it
    due: float = math.inf  # how many jobs may be taken, in all, before it is
    crowdings: int = 0  # times that it ran short of the GPU's memory or time
    losses: int = 0  # workers that ended over it
    moves: int = 0  # workers that went away for reasons of their own


class Schedule:
    """A window on the source, grouped by reference. A job that is `patience` turns late goes first."""

    def __init__(self, patience: float = math.inf) -> None:
        self._patience = patience
        self._groups: dict[str, deque[Job]] = {}  # in order of first appearance
        self._last: dict[Hashable, str] = {}  # each worker's reference
        self._count = self._characters = self._taken = 0

    def __len__(self) -> int:
        return self._count

    @property
    def full(self) -> bool:
        return self._count >= MOST_ITEMS or self._characters >= MOST_CHARACTERS

    def add(self, job: Job) -> None:
        job.due = self._taken + self._count + self._patience
        self._groups.setdefault(digest(job.item.reference), deque()).append(job)
        self._tally(job, 1)

    def take(self, worker: Hashable) -> Job:
        if self._patience < math.inf:
            oldest = min(self._groups, key=lambda key: self._groups[key][0].due)
            if self.overdue(self._groups[oldest][0]):
                self._last[worker] = oldest
        key = self._last.get(worker)
        if key is None or key not in self._groups:
            takers = Counter(self._last.values())
            key = self._last[worker] = next((key for key in self._groups if not takers[key]), None) or max(
                self._groups, key=lambda key: len(self._groups[key]) / (takers[key] + 1)
            )
        job = self._groups[key][0]
        self._remove(key, job)
        self._taken += 1
        return job

    def overdue(self, job: Job) -> bool:
        return job.due <= self._taken

    def discard(self, job: Job) -> None:
        if job in self._groups.get(key := digest(job.item.reference), ()):
            self._remove(key, job)

    def forget(self, worker: Hashable) -> None:
        """Its process has ended, and with it what it kept."""
        self._last.pop(worker, None)

    def _remove(self, key: str, job: Job) -> None:
        self._groups[key].remove(job)
        if not self._groups[key]:
            del self._groups[key]
        self._tally(job, -1)

    def _tally(self, job: Job, sign: int) -> None:
        self._count += sign
        self._characters += sign * (len(job.item.reference) + len(job.item.candidate))
