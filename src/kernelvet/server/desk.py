"""The life of a task: accepted, queued, judged, stored. All of it happens in the event loop's thread."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from kernelvet.audit.row import Row
from kernelvet.errors import UsageError
from kernelvet.server import replies
from kernelvet.server.order import Order
from kernelvet.server.policy import Policy
from kernelvet.server.refusal import Refusal
from kernelvet.server.replies import Reply
from kernelvet.server.store import Finished, Store
from kernelvet.service.standing import Service

MOST_TRIES = 3  # A task that was under way whenever the server died may be why it did.
STOPPING = "the server is stopping; a task that it accepted goes on when it is back"

Answer = asyncio.Future[Reply | None]  # None if the server stops first


@dataclass(eq=False)
class _Open:
    order: Order
    submitted: float
    answer: Answer
    row: Future[Row] | None = None
    started: float | None = None


class Desk:
    def __init__(self, service: Service, store: Store, policy: Policy, capacity: int) -> None:
        self.service, self.policy, self.capacity = service, policy, capacity
        self.processed = 0  # tasks that this run has finished
        self.stopped = False
        self.failure: Exception | None = None  # why it stopped by itself
        self._store = store
        self._open: dict[str, _Open] = {}  # the oldest first

    @property
    def counts(self) -> tuple[int, int]:
        """Of the tasks that wait, and of those under way."""
        waiting = sum(task.started is None for task in self._open.values())
        return waiting, len(self._open) - waiting

    def resume(self) -> None:
        """Take up what an earlier server accepted, even beyond the queue's size."""
        for order, submitted, tries in self._store.unfinished():
            task = self._enter(order, submitted)
            if tries >= MOST_TRIES:
                self._finish(task, replies.unjudged(f"the server died {tries} times while it was under way"))
            else:
                self._dispatch(task)

    def submit(self, asked: Sequence[tuple[Order, bool]]) -> list[Answer]:
        """Each order comes with its `force_refresh`. All are accepted, or none."""
        if self.stopped:
            raise Refusal(503, STOPPING)
        orders: dict[str, Order] = {}
        for order, _ in asked:
            if orders.setdefault(order.id, order).fingerprint != order.fingerprint:
                raise Refusal(400, f"two different tasks have the task_id {order.id!r}")
        forced = {order.id for order, force in asked if force}
        answers = {name: known for name, order in orders.items() if (known := self._known(order, name in forced))}
        fresh = [order for order in orders.values() if order.id not in answers]
        if len(fresh) > self.capacity:
            raise Refusal(413, f"the batch has {len(fresh)} new tasks, and the queue holds {self.capacity}")
        if (added := sum(order.id not in self._open for order in fresh)) and len(self._open) + added > self.capacity:
            raise Refusal(429, f"the queue is full: it holds {self.capacity:,} unfinished tasks")
        self._store.accept(fresh, now := time.time())
        for order in fresh:
            if replaced := self._open.get(order.id):
                self._close(replaced, _whole(replaced, replies.unjudged("replaced by another task with its task_id")))
            task = self._enter(order, now)
            answers[order.id] = task.answer
            self._dispatch(task)
        return [answers[order.id] for order, _ in asked]

    def _known(self, order: Order, force: bool) -> Answer | None:
        """A reply that holds no judgement is not reused, since its cause may have passed."""
        task = self._open.get(order.id)
        if task and task.order.fingerprint == order.fingerprint:  # Even if forced: the client may only be retrying.
            return task.answer
        if force:
            return None
        stored = self._store.finished(order.id)
        if task or (stored and stored.fingerprint != order.fingerprint):
            raise Refusal(409, f"a different task has the task_id {order.id!r}; set force_refresh to replace it")
        if not stored or stored.terms != self.policy.terms or stored.reply["correctness"] is None:
            return None
        answer: Answer = asyncio.get_running_loop().create_future()
        answer.set_result(stored.reply)
        return answer

    def status(self, name: str) -> Reply:
        """With the error too, which KernelGYM's trainer looks for here."""
        about = dict.fromkeys(("progress", "estimated_completion", "queue_position", "assigned_device"))
        if not (task := self._open.get(name)):
            reply = self.result(name)
            return about | {key: reply[key] for key in ("task_id", "status", "error_message", "error_code")}
        if task.started is None:
            about["queue_position"] = [other for other in self._open.values() if other.started is None].index(task) + 1
        state = "pending" if task.started is None else "processing"
        return about | {"task_id": name, "status": state, "error_message": None, "error_code": None}

    def result(self, name: str) -> Reply:
        if name in self._open:
            raise Refusal(404, f"the task {name!r} has not finished")
        if not (stored := self._store.finished(name)):
            raise Refusal(404, f"there is no task {name!r}, or its result is no longer kept")
        return stored.reply

    def cancel(self, name: str) -> None:
        if not (task := self._open.get(name)):
            raise Refusal(404, f"no unfinished task has the task_id {name!r}")
        self._finish(task, replies.unjudged("cancelled"))

    def stop(self, failure: Exception | None = None) -> None:
        """Unfinished tasks stay in the store."""
        if self.stopped:
            return
        self.stopped, self.failure = True, failure
        tasks = list(self._open.values())
        if not failure:
            with contextlib.suppress(sqlite3.Error):
                self._store.count_tries((task.order.id for task in tasks if task.started), -1)
        for task in tasks:
            self._close(task, None)

    def _enter(self, order: Order, submitted: float) -> _Open:
        task = self._open[order.id] = _Open(order, submitted, asyncio.get_running_loop().create_future())
        return task

    def _dispatch(self, task: _Open) -> None:
        loop = asyncio.get_running_loop()

        def relay(step: Callable[[_Open], None]) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._advance, step, task)

        try:
            task.row = self.service.submit(self.policy.request(task.order), lambda: relay(self._started))
        except Exception as error:
            self.stop(error)
            self._close(task, None)
        else:
            task.row.add_done_callback(lambda _: relay(self._judged))

    def _advance(self, step: Callable[[_Open], None], task: _Open) -> None:
        """A server that cannot judge, or cannot keep what it judges, stops rather than fail one task after another."""
        try:
            if not task.answer.done():
                step(task)
        except sqlite3.Error as error:
            self.stop(UsageError(f"cannot write to the store {self._store.path}: {error}"))
        except Exception as error:
            self.stop(error)

    def _started(self, task: _Open) -> None:
        if task.started is None:
            self._store.count_tries([task.order.id], 1)
            task.started = time.time()

    def _judged(self, task: _Open) -> None:
        assert task.row
        self._finish(task, replies.from_row(task.row.result(), task.order, self.policy))

    def _finish(self, task: _Open, outcome: Reply) -> None:
        reply = _whole(task, outcome)
        self._store.finish(task.order.id, Finished(task.order.fingerprint, self.policy.terms, reply))
        self.processed += 1
        self._close(task, reply)

    def _close(self, task: _Open, reply: Reply | None) -> None:
        if not task.answer.done():
            del self._open[task.order.id]
            task.answer.set_result(reply)
            if task.row:
                task.row.cancel()
            task.row = None  # Its callbacks hold the task, which would otherwise wait for the cycle collector.


def _whole(task: _Open, outcome: Reply) -> Reply:
    now = time.time()
    return {
        "task_id": task.order.id,
        **outcome,
        "submitted_at": replies.timestamp(task.submitted),
        "completed_at": replies.timestamp(now),
        "processing_time": None if task.started is None else round(now - task.started, 3),
    }
