"""Keeping the workers busy. Each blocking call to one has a thread; all decisions are made in the caller's."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from kernelvet.audit.crew import Lost, Unavailable, Worker
from kernelvet.audit.item import Item
from kernelvet.audit.row import Row, error_row
from kernelvet.audit.schedule import Job, Schedule
from kernelvet.errors import UsageError

CROWDED_BATCH = 64  # Judging alone drains a GPU, so such kernels wait for the end, or until there are this many.
THINNING = 4  # Such kernels are first tried again on this many times fewer workers.
RETRY_SECONDS = 5.0
MOST_JOBS_A_PROCESS = 1000  # Whatever references leave behind in a worker is then freed.

_USUAL_START_SECONDS, _LONGEST_RETRY_SECONDS = 60, 300
_MOST_LOSSES, _MOST_MOVES, _MOST_FAILED_STARTS = 2, 8, 5


@dataclass(eq=False)
class _Seat:
    worker: Worker
    state: Literal["cold", "starting", "idle", "judging", "alone", "resting"] = "cold"
    since: float = 0.0
    job: Job | None = None
    dropped: bool = False  # Nobody waits for its job any more.
    served: int = 0  # jobs since it started
    failed_starts: int = 0
    not_before: float = 0.0


class Dispatcher:
    def __init__(
        self,
        workers: Sequence[Worker],
        earlier: Callable[[Item], Row | None],
        finish: Callable[[Item, Row], None],
        patience: float = math.inf,
    ) -> None:
        self.schedule = Schedule(patience)
        self._seats = [_Seat(worker) for worker in workers]
        self._earlier, self._finish = earlier, finish
        self._news = threading.Event()
        self._calls: dict[Future[Any], _Seat] = {}
        self._crowded: deque[Job] = deque()
        self._clearing = self._any_started = False

    @property
    def busy(self) -> bool:
        return bool(self.schedule or self._crowded or any(seat.job for seat in self._seats))

    @property
    def crowded(self) -> int:
        """How many kernels wait for more of a GPU."""
        return len(self._crowded)

    @property
    def under_way(self) -> set[str]:
        return {seat.job.item.id for seat in self._seats if seat.job}

    def step(self, seconds: float, more_to_come: bool) -> None:
        """Hand out work, and wait this long at most for some to come back."""
        at_end = not more_to_come and not self.schedule
        pressing = len(self._crowded) >= CROWDED_BATCH or any(map(self.schedule.overdue, self._crowded))
        self._clearing = bool(self._crowded) and (self._clearing or at_end or pressing)
        for place in dict.fromkeys(seat.worker.place for seat in self._seats):
            seats = [seat for seat in self._seats if seat.worker.place == place]
            if any(seat.state == "alone" for seat in seats):
                continue
            if not (self._clearing and self._crowded):
                if not any(seat.job and seat.job.crowdings for seat in seats):  # A second try keeps its few neighbours.
                    self._fill(seats)
            elif len(seats) // THINNING > 1 and (hopeful := [job for job in self._crowded if job.crowdings == 1]):
                self._thin(seats, hopeful)
            else:
                self._clear(seats)
        if self._calls or self.busy:
            self._news.wait(seconds)
        self._news.clear()
        self.collect()
        for seat in self._seats:
            self._enforce(seat)

    def wake(self) -> None:
        """Cut a step's wait short. Any thread may."""
        self._news.set()

    def drop(self, job: Job) -> None:
        """It gets no row, and a worker that has it is ended."""
        self.schedule.discard(job)
        if job in self._crowded:
            self._crowded.remove(job)
        for seat in self._seats:
            if seat.job is job:
                seat.dropped = True
                seat.worker.interrupt()

    def collect(self) -> None:
        for call in sorted((call for call in self._calls if call.done()), key=lambda call: bool(call.exception())):
            self._settle(self._calls.pop(call), call)

    def close(self) -> None:
        """Forget the calls that are under way, which end with the crew."""
        self._calls.clear()

    def _enforce(self, seat: _Seat) -> None:
        if (job := seat.job) and not seat.dropped and time.monotonic() - seat.since > job.seconds:
            seat.dropped = True
            self._finish(job.item, error_row(job.item, f"not judged within {job.seconds:g} s") | {"timed_out": True})
        if seat.dropped:  # At every step, since the worker may have been between two processes.
            seat.worker.interrupt()

    def _fill(self, seats: list[_Seat]) -> None:
        for seat in seats:
            if seat.state == "idle" and self.schedule:
                self._judge(seat, self.schedule.take(seat), alone=False)
        for seat in seats:
            lately = time.monotonic() - _USUAL_START_SECONDS  # On a cluster, a start may wait for a node.
            if len(self.schedule) > sum(other.state == "starting" and other.since > lately for other in self._seats):
                self._start(seat)

    def _thin(self, seats: list[_Seat], jobs: list[Job]) -> None:
        """Judge them among few neighbours, so that they need not go one by one, nor all wait for one slow kernel."""
        few = len(seats) // THINNING
        idle = [seat for seat in seats if seat.state == "idle"]
        for seat in idle[few:]:
            self._call(seat, "resting", seat.worker.rest)
        if any(seat.state == "resting" for seat in seats):
            return
        jobs = jobs[: max(few - sum(seat.state in ("judging", "starting") for seat in seats), 0)]
        for seat, job in zip(idle, jobs):
            self._crowded.remove(job)
            self._judge(seat, job, alone=False)
        cold = sorted((seat for seat in seats if seat.state == "cold"), key=lambda seat: seat.not_before)
        for seat in cold[: len(jobs[len(idle) :])]:
            self._start(seat)

    def _clear(self, seats: list[_Seat]) -> None:
        """Leave one worker on the GPU, since even an idle one holds memory there."""
        idle = [seat for seat in seats if seat.state == "idle"]
        for seat in idle[1:]:
            self._call(seat, "resting", seat.worker.rest)
        if all(seat.state in ("cold", "idle") for seat in seats):
            if idle:
                self._judge(idle[0], self._crowded.popleft(), alone=True)
            else:
                self._start(min(seats, key=lambda seat: seat.not_before))

    def _start(self, seat: _Seat) -> None:
        if seat.state == "cold" and time.monotonic() >= seat.not_before:
            self._call(seat, "starting", seat.worker.start)

    def _judge(self, seat: _Seat, job: Job, alone: bool) -> None:
        seat.job, seat.served = job, seat.served + 1
        self._call(seat, "alone" if alone else "judging", seat.worker.judge, job.item, self._earlier(job.item), alone)
        if job.started:
            job.started()

    def _call(self, seat: _Seat, state: Any, method: Callable[..., Any], *arguments: Any) -> None:
        """Not in an executor, whose threads the interpreter would wait for before anything could end the workers."""
        call: Future[Any] = Future()

        def run() -> None:
            try:
                call.set_result(method(*arguments))
            except BaseException as error:
                call.set_exception(error)
            self.wake()

        seat.state, seat.since = state, time.monotonic()
        self._calls[call] = seat
        threading.Thread(target=run, name="kernelvet worker", daemon=True).start()

    def _settle(self, seat: _Seat, call: Future[Any]) -> None:
        state, job, seat.job = seat.state, seat.job, None
        if seat.dropped:
            self._cool(seat)
            return
        try:
            row = call.result()
        except (Lost, Unavailable) as error:
            self._cool(seat)
            if job:
                self._retry(job, error, state == "alone")
            elif state == "starting":
                self._failed_start(seat, error)
            return
        seat.state, seat.failed_starts, self._any_started = "idle", 0, True
        if state == "resting":
            self._cool(seat)
        elif job and row is not None:
            self._finish(job.item, row)
        elif job and state == "alone":
            self._finish(job.item, error_row(job.item, "the GPU's memory ran out, even with no other kernel on it"))
        elif job:
            job.crowdings += 1
            self._crowded.append(job)
        if seat.served >= MOST_JOBS_A_PROCESS:
            self._call(seat, "resting", seat.worker.rest)

    def _cool(self, seat: _Seat) -> None:
        seat.state, seat.dropped, seat.served = "cold", False, 0
        self.schedule.forget(seat)

    def _retry(self, job: Job, error: Exception, alone: bool) -> None:
        job.losses += isinstance(error, Lost)
        job.moves += isinstance(error, Unavailable)
        if job.losses >= _MOST_LOSSES:
            self._finish(job.item, error_row(job.item, f"two workers were lost over it; the second {error}"))
        elif job.moves >= _MOST_MOVES:
            self._finish(job.item, error_row(job.item, f"{job.moves} workers went away before it was judged: {error}"))
        elif alone:
            self._crowded.append(job)
        else:
            self.schedule.add(job)

    def _failed_start(self, seat: _Seat, error: Exception) -> None:
        """A neighbour may hold the GPU's memory for a while, and a node may come back."""
        seat.failed_starts += 1
        seat.not_before = time.monotonic() + min(RETRY_SECONDS * seat.failed_starts, _LONGEST_RETRY_SECONDS)
        if all(other.failed_starts >= (_MOST_FAILED_STARTS if self._any_started else 1) for other in self._seats):
            raise UsageError(f"no worker starts on this machine: {error}")
