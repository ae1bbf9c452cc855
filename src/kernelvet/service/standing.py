"""A dispatcher that keeps running, and takes requests from any thread."""

from __future__ import annotations

import contextlib
import queue
import threading
from concurrent.futures import Future, InvalidStateError

from kernelvet.audit.crew import Crew
from kernelvet.audit.dispatch import Dispatcher
from kernelvet.audit.item import Item, Settings
from kernelvet.audit.row import Row
from kernelvet.audit.schedule import Job
from kernelvet.errors import KernelvetError
from kernelvet.service.request import Request

_STEP_SECONDS = 0.02


class Service:
    """It owns the crew, whose judging module must be `request.JUDGING`."""

    def __init__(self, crew: Crew, settings: Settings, jobs: int | None = None) -> None:
        self._crew = crew
        workers = crew.workers(settings, jobs, ())
        self.workers = len(workers)
        self._dispatcher = Dispatcher(workers, lambda item: None, self._finish)
        self._arrivals: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._waiting: dict[int, Future[Row]] = {}
        self._lock = threading.Lock()
        self.failure: Exception | None = None  # why it takes no more requests
        self._thread = threading.Thread(target=self._run, name="kernelvet service", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Future[Row]:
        """The row has `error` where the reference is unusable or workers were lost. It raises if the service ends."""
        future: Future[Row] = Future()
        with self._lock:
            if self.failure:
                raise self.failure
            self._waiting[id(request)] = future
            self._arrivals.put(request)
        return future

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _finish(self, item: Item, row: Row) -> None:
        with contextlib.suppress(InvalidStateError):
            self._waiting.pop(id(item)).set_result(row)

    def _run(self) -> None:
        failure: Exception = KernelvetError("the workers were shut down")
        try:
            while self._admit():
                self._dispatcher.step(_STEP_SECONDS, more_to_come=False)
        except Exception as error:
            failure = error
        with self._lock:
            self.failure = failure
        self._dispatcher.close()
        self._crew.close()
        for future in self._waiting.values():
            with contextlib.suppress(InvalidStateError):
                future.set_exception(failure)

    def _admit(self) -> bool:
        """False once the service is to end."""
        while not self._arrivals.empty() or not self._dispatcher.busy:
            if (request := self._arrivals.get()) is None:
                return False
            self._dispatcher.schedule.add(Job(request))
        return True
