"""Room on a shared GPU for a probe that takes gigabytes.

A probe allocates only after it is let in, so checks that went by free memory alone would all enter at once. Each one
therefore claims what it needs, a lock for every gibibyte, and the others count that as taken.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from kernelvet.hardware import room_for
from kernelvet.judge.locks import Locks

_GIB = 2**30
_DOOR, _FIRST_CLAIM = 2, 3  # The bytes before these are for taking turns.
_PATIENCE = 120.0  # seconds that one check waits in all
_SHORT_PATIENCE = 5.0  # that one probe waits for memory which no other probe has claimed
_POLL_SECONDS = 0.1

CROWDED = "of free device memory"


class Room:
    """One check's access."""

    def __init__(self, locks: Locks, memory: Callable[[], tuple[int, int]]) -> None:
        """`memory` gives the free bytes, and the total."""
        self._locks, self._memory = locks, memory
        self._waited = 0.0

    @contextlib.contextmanager
    def claimed(self, needed: int, give_way: Callable[[], object]) -> Iterator[str | None]:
        """Yields why there is no room, if so. `give_way` is called while it waits."""
        total = self._memory()[1]
        try:
            if (wanted := room_for(needed, total)) is None:
                yield f"it takes about {needed / _GIB:.0f} GiB, too much of this GPU's {total / _GIB:.0f}"
            elif not self._wait(wanted, total, give_way):
                yield f"it needs about {wanted / _GIB:.0f} GiB {CROWDED}"
            else:
                yield None
        finally:
            self._locks.drop(_FIRST_CLAIM, total // _GIB)

    def _wait(self, wanted: int, total: int, give_way: Callable[[], object]) -> bool:
        in_vain = 0.0
        while True:
            free, claimed = self._try(wanted, total)
            if free - claimed >= wanted:
                return True
            if self._waited >= _PATIENCE or in_vain >= _SHORT_PATIENCE:
                return free >= wanted  # A claim that is never dropped must not get a probe skipped.
            give_way()
            time.sleep(_POLL_SECONDS)
            self._waited += _POLL_SECONDS
            in_vain += _POLL_SECONDS * (free + claimed < wanted)

    def _try(self, wanted: int, total: int) -> tuple[int, int]:
        """The bytes that are free, and those that others have claimed. It makes its claim if they leave room."""
        locks = self._locks
        if not locks.take(_DOOR):
            return self._memory()[0], total * locks.usable
        units = range(_FIRST_CLAIM, _FIRST_CLAIM + total // _GIB)
        unclaimed = [unit for unit in units if locks.take(unit)]
        free, claimed = self._memory()[0], (len(units) - len(unclaimed)) * _GIB
        kept = -(-wanted // _GIB) if free - claimed >= wanted else 0
        for unit in unclaimed[kept:]:
            locks.drop(unit)
        locks.drop(_DOOR)
        return free, claimed
