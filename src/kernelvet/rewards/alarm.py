"""Making sure that somebody hears of replies that could not be judged."""

from __future__ import annotations

import threading

from kernelvet.audit.item import digest
from kernelvet.errors import KernelvetError
from kernelvet.rewards.ladder import Grade
from kernelvet.rewards.workers import log


class Alarm:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._tasks: set[str] = set()  # with an inconclusive reply since a kernel was last run and judged

    def see(self, reference: str, grade: Grade, patience: int | None) -> None:
        with self._lock:
            if grade.status == "inconclusive":
                self._count += 1
                self._tasks.add(digest(reference))
                log.warning(
                    "kernelvet: an inconclusive reply gets %g (%d so far): %s", grade.value, self._count, grade.reason
                )
                if patience is not None and len(self._tasks) > patience:
                    raise KernelvetError(
                        f"replies to {len(self._tasks)} task(s) in a row were inconclusive, and max_inconclusive is "
                        f"{patience}; the last: {grade.reason}"
                    )
            elif grade.status != "no_build":
                self._tasks.clear()
