"""`audit`: judge the kernels that a folder lacks, and store each row as it comes."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kernelvet.audit import store
from kernelvet.audit.crew import Crew
from kernelvet.audit.dispatch import Dispatcher
from kernelvet.audit.item import BadItem, Item, Settings
from kernelvet.audit.ledger import Ledger
from kernelvet.audit.pool import Pool
from kernelvet.audit.row import Row, error_row, identified
from kernelvet.audit.schedule import Job
from kernelvet.audit.wholesale import Wholesale
from kernelvet.errors import UsageError

MOST_JOBS = 1024

_STEP_SECONDS = 0.2

Stop = Literal["time limit", "signal", "wholesale"]


@dataclass
class Summary:
    """Of the items that this run has come to."""

    judged: int = 0  # by this run's workers
    current: int = 0  # stored already, and needing no work
    unreadable: int = 0
    repeated: int = 0  # skipped, because an earlier item has their id
    verdicts: Counter[str] = field(default_factory=Counter)  # "error" for a row that has none
    workers: int = 0
    seconds: float = 0.0
    stopped: Stop | None = None  # None once every item has its row
    remarks: list[str] = field(default_factory=list)

    @property
    def done(self) -> int:
        return self.judged + self.current + self.unreadable + self.repeated


def audit(
    items: Iterable[Item | BadItem],
    folder: Path,
    settings: Settings,
    *,
    jobs: int | None = None,
    time_limit: float | None = None,
    keep_going: bool = False,
    readable: Sequence[str] = (),
    progress: Callable[[Summary], None] | None = None,
    crew: Crew | None = None,
) -> Summary:
    """Give each item a current row in `folder`.

    Args:
        settings: They may add gates, profiles and timing to the folder's, and must agree with it on the rest.
        jobs: How many workers. By default, as many as the cores and the memory hold.
        time_limit: Seconds after which the kernels under way are dropped. SIGTERM and Ctrl-C do the same.
        keep_going: Go on even if the items fail the standard test wholesale.
        readable: Folders that hold the items' `paths`. A confined worker is restarted for any path outside them.
        progress: Called several times a second.
        crew: The workers, which the caller closes. By default a `Pool` on this machine.

    Raises:
        UsageError: The settings conflict, another audit has the folder, the disk is full, or no worker starts.
    """
    began = time.monotonic()
    check_limits(jobs, time_limit)
    with contextlib.ExitStack() as stack:
        signalled = stack.enter_context(_signals())
        crew = crew or stack.enter_context(contextlib.closing(Pool(settings.sandbox)))
        if settings.device == "cuda" and not crew.has_gpu():
            raise UsageError("device is cuda, but PyTorch sees no GPU; use cpu to interpret Triton kernels")
        ledger = stack.enter_context(contextlib.closing(Ledger(folder, settings)))
        books = stack.enter_context(contextlib.closing(_Books(ledger)))
        workers = crew.workers(ledger.settings, jobs, readable)
        dispatcher = stack.enter_context(contextlib.closing(Dispatcher(workers, books.earlier, books.finish)))
        summary, source, more = books.summary, iter(items), True
        summary.workers = len(workers)
        while more or dispatcher.busy:
            if signalled.is_set() or time.monotonic() - began >= (time_limit or math.inf):
                summary.stopped = "signal" if signalled.is_set() else "time limit"
            elif summary.judged and not keep_going and books.wholesale.certain(dispatcher.under_way):
                summary.stopped = "wholesale"
            if summary.stopped:
                dispatcher.collect()
                break
            until = time.monotonic() + _STEP_SECONDS
            while more and not dispatcher.schedule.full and time.monotonic() < until:
                if (item := next(source, None)) is None:
                    more = False
                elif books.needs_work(item) and isinstance(item, Item):
                    dispatcher.schedule.add(Job(item))
            dispatcher.step(0 if more and not dispatcher.schedule.full else _STEP_SECONDS, more)
            summary.seconds = time.monotonic() - began
            if progress:
                progress(summary)
        summary.remarks = sorted({worker.remark for worker in workers} - {""})
        summary.remarks += filter(None, [books.wholesale.warning])
        if dispatcher.crowded:
            summary.remarks.append(
                f"The GPU's memory or time ran short for {dispatcher.crowded:,} of the kernels, which have no row yet; "
                "fewer --jobs would leave them more"
            )
    summary.seconds = time.monotonic() - began
    return summary


def check_limits(jobs: int | None, time_limit: float | None) -> None:
    if jobs is not None and not 1 <= jobs <= MOST_JOBS:
        raise UsageError(f"jobs is {jobs}; it must be from 1 to {MOST_JOBS}")
    if time_limit is not None and not time_limit > 0:
        raise UsageError(f"the time limit is {time_limit}; it must be a positive number of seconds")


class _Books:
    """What is known of each item, and the counts."""

    def __init__(self, ledger: Ledger) -> None:
        from kernelvet.audit import judging  # It imports torch, which the nursery is doing meanwhile.

        self._ledger, self._is_current = ledger, judging.is_current
        self._seen = store.Places()
        self.summary, self.wholesale = Summary(), Wholesale()

    def needs_work(self, item: Item | BadItem) -> bool:
        if self._seen.get(item.id) is not None:
            self.summary.repeated += 1
            return False
        self._seen.put(item.id, 0)
        stored = self._ledger.get(item.id)
        if isinstance(item, BadItem):
            row = error_row(item, item.error)
            if not stored or ("error" in stored and stored != row):  # A verdict outlasts its source.
                self._ledger.add(row)
            self.summary.unreadable += 1
            return False
        if not stored or not _same_kernel(stored, item) or not self._is_current(stored, item, self._ledger.settings):
            return True
        self._ledger.keep(item)  # Published rows come without their texts.
        if (row := identified(stored, item)) != stored:
            self._ledger.add(row)
        self.summary.current += 1
        self._count(row)
        return False

    def earlier(self, item: Item) -> Row | None:
        row = self._ledger.get(item.id)
        return row if row and "error" not in row and _same_kernel(row, item) else None

    def finish(self, item: Item, row: Row) -> None:
        row = identified(row, item) | ({"entry": item.entry} if item.entry != "ModelNew" else {})
        self._ledger.add(row, item)
        self.summary.judged += 1
        self._count(row)

    def _count(self, row: Row) -> None:
        self.summary.verdicts[row.get("verdict", "error")] += 1
        self.wholesale.see(row)

    def close(self) -> None:
        self._seen.close()


def _same_kernel(row: Row, item: Item) -> bool:
    return row.get("sha256") == item.hashes and row.get("entry", "ModelNew") == item.entry


@contextlib.contextmanager
def _signals() -> Iterator[threading.Event]:
    """The first asks for a clean stop. A second interrupts, should the source be stuck."""
    signalled = threading.Event()

    def note(number: int, frame: object) -> None:
        signalled.set()
        signal.signal(number, signal.default_int_handler)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield signalled
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
