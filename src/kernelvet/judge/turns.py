"""Taking turns on a GPU. Checks share it, and one that is timing has it alone.

Whoever wants the GPU alone first holds the gate, so that the others cannot keep it waiting for ever.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from kernelvet.judge.locks import Locks

_GATE, _FLOOR = 0, 1
_PATIENCE = 600.0  # seconds: as long as a neighbour may compile


class Turns:
    def __init__(self, locks: Locks, patience: float = _PATIENCE) -> None:
        self._locks, self._patience = locks, patience
        self.give_way()

    def give_way(self) -> float:
        """Call while the GPU is idle. It waits if another check wants the GPU alone, and returns the seconds."""
        started = time.monotonic()
        self._locks.drop(_FLOOR)
        if not self._enter(shared=True):
            self._locks.close()
        self._locks.drop(_GATE)
        return time.monotonic() - started

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Yields whether the others did give way."""
        self._locks.drop(_FLOOR)
        try:
            yield self._enter(shared=False)
        finally:
            self._locks.drop(_GATE)
            self.give_way()

    def _enter(self, shared: bool) -> bool:
        return self._locks.take(_GATE, shared, 2 * self._patience) and self._locks.take(_FLOOR, shared, self._patience)
