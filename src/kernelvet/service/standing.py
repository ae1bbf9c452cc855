"""A dispatcher that keeps running, and takes requests from any thread."""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import math
import os
import pickle
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from kernelvet.audit.crew import Crew
from kernelvet.audit.dispatch import Dispatcher
from kernelvet.audit.item import Item, Settings
from kernelvet.audit.row import Row
from kernelvet.audit.schedule import Job
from kernelvet.errors import KernelvetError, UsageError, one_line
from kernelvet.service.request import Request

_STEP_SECONDS = 0.2
_PATIENCE = 16  # turns, for each worker, by which a request may be put off while workers stay with their references


class Service:
    """It owns the crew, whose judging module must be `request.JUDGING`. It is closed at the interpreter's exit."""

    def __init__(self, crew: Crew, settings: Settings, jobs: int | None = None) -> None:
        self._crew = crew
        try:
            self._workers = crew.workers(settings, jobs, ())
        except BaseException:
            crew.close()
            raise
        self.workers = len(self._workers)
        self.failure: Exception | None = None  # why it takes no more requests
        self._dispatcher = Dispatcher(self._workers, lambda item: None, self._finish, _PATIENCE * self.workers)
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # for the service's own thread
        self._waiting: dict[int, tuple[Job, Future[Row]]] = {}  # by the identity of the job's item
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="kernelvet service", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, request: Request, started: Callable[[], None] | None = None) -> Future[Row]:
        """A row with no report has `error`, and `refused` if `check` raised or `timed_out` if the deadline passed.

        Cancelling the future stops the check, even one that is under way. It raises `failure` if the service ends.
        `started` is told when a worker takes the request. Like the future's callbacks, it must not block.
        """
        if os.getpid() != self._process:
            raise UsageError("the workers belong to the process that this one was forked from")
        try:
            pickle.dumps(request.options)
        except Exception as error:
            raise UsageError(f"the request's options cannot be sent to a worker: {one_line(error)}") from None
        job = Job(copy.copy(request), request.deadline or math.inf, started)  # One request may be submitted twice.
        future: Future[Row] = Future()
        key = id(job.item)
        future.add_done_callback(functools.partial(self._done, key))
        with self._lock:
            if self.failure:
                raise copy.copy(self.failure)
            self._waiting[key] = job, future
            self._order(functools.partial(self._dispatcher.schedule.add, job))
        return future

    def warm(self) -> list[str]:
        """Wait until a worker has started, and say what its confinement lacks."""
        self.submit(Request("", "", "", "")).result()
        return sorted({worker.remark for worker in self._workers} - {""})

    def close(self) -> None:
        """End the workers at once. Requests that have no row yet fail."""
        if os.getpid() == self._process:
            self._fail(KernelvetError("the workers were shut down"))
            self._order(lambda: None)
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _order(self, order: Callable[[], None]) -> None:
        self._orders.put(order)
        self._dispatcher.wake()

    def _fail(self, failure: Exception) -> None:
        with self._lock:
            self.failure = self.failure or failure

    def _done(self, key: int, future: Future[Row]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # Only then does `concurrent.futures.wait` see it.
            self._order(functools.partial(self._drop, key, future))

    def _drop(self, key: int, future: Future[Row]) -> None:
        if (entry := self._waiting.get(key)) and entry[1] is future:  # Else its row came first.
            del self._waiting[key]
            self._dispatcher.drop(entry[0])

    def _finish(self, item: Item, row: Row) -> None:
        with contextlib.suppress(InvalidStateError):
            self._waiting.pop(id(item))[1].set_result(row)

    def _run(self) -> None:
        try:
            while not self.failure:
                if self._dispatcher.busy and self._orders.empty():
                    self._dispatcher.step(_STEP_SECONDS, more_to_come=False)
                else:
                    self._obey()
        except Exception as error:
            self._fail(error)
        try:
            self._dispatcher.close()
            self._crew.close()
        finally:
            atexit.unregister(self.close)
            while self._waiting:
                with contextlib.suppress(InvalidStateError):
                    self._waiting.popitem()[1][1].set_exception(copy.copy(self.failure))

    def _obey(self) -> None:
        """Only the orders that are there now, so that a flood of them does not keep the workers waiting."""
        for _ in range(max(1, self._orders.qsize())):
            self._orders.get()()
        if not self.failure:
            self._dispatcher.step(0, more_to_come=False)
