"""KernelGYM's client routes."""

from __future__ import annotations

import asyncio
import json
import sqlite3
import time
from typing import Any

import psutil
from fastapi import Depends, FastAPI, Request, Response
from starlette.types import ASGIApp

from kernelvet._version import __version__
from kernelvet.server import bodies
from kernelvet.server.desk import STOPPING, Answer, Desk
from kernelvet.server.guard import Guard
from kernelvet.server.refusal import Refusal
from kernelvet.server.replies import Reply, timestamp


def application(desk: Desk, token: str | None) -> ASGIApp:
    async def serving() -> None:
        if desk.stopped:
            raise Refusal(503, STOPPING)

    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(serving)])
    began = time.monotonic()

    @app.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(sqlite3.Error)
    async def unstored(request: Request, error: sqlite3.Error) -> Response:
        return Refusal(503, f"the server's store failed, so nothing was changed: {error}").response()

    def submit(tasks: list[bodies.Evaluation]) -> list[Answer]:
        return desk.submit([(task.order(), task.force_refresh) for task in tasks])

    @app.post("/evaluate")
    async def evaluate(request: Request) -> Response:
        answers = submit([await bodies.read(request, bodies.Evaluation)])
        return _json(*await _replies(request, answers))

    @app.post("/evaluate/batch")
    async def evaluate_batch(request: Request) -> Response:
        batch, submitted = await bodies.read(request, bodies.Batch), time.time()
        name, answers = batch.batch_id, submit(batch.tasks)
        del batch
        results = await _replies(request, answers)
        completed = sum(reply["status"] == "completed" for reply in results)
        counts = {"total_tasks": len(results), "completed_tasks": completed, "failed_tasks": len(results) - completed}
        times = {"submitted_at": timestamp(submitted), "completed_at": timestamp(time.time())}
        return _json({"batch_id": name, **counts, "results": results, "batch_status": "completed", **times})

    @app.get("/status/{name:path}")
    async def status(name: str) -> Response:
        return _json(desk.status(name))

    @app.get("/results/{name:path}")
    async def results(name: str) -> Response:
        return _json(desk.result(name))

    @app.delete("/tasks/{name:path}")
    async def cancel(name: str) -> Response:
        desk.cancel(name)
        return _json({"message": f"the task {name!r} is cancelled"})

    @app.get("/health")
    async def health() -> Response:
        pending, processing = desk.counts
        queue = {"pending": pending, "processing": processing, "completed": desk.processed, "capacity": desk.capacity}
        return _json(
            {
                "status": "healthy",
                "timestamp": timestamp(time.time()),
                "gpu_status": {"device": desk.policy.settings.device, "workers": desk.service.workers},
                "queue_status": queue,
                "memory_usage": {"memory_percent": psutil.virtual_memory().percent},
                "active_tasks": pending + processing,
                "total_processed": desk.processed,
                "uptime": round(time.monotonic() - began, 1),
                "version": __version__,
            }
        )

    return Guard(app, token)


def _json(body: dict[str, Any]) -> Response:
    """In ASCII, since a candidate's error message need not be valid Unicode."""
    return Response(json.dumps(body), media_type="application/json", headers={"X-Content-Type-Options": "nosniff"})


async def _replies(request: Request, answers: list[Answer]) -> list[Reply]:
    """A client that leaves is not waited for, and its tasks go on."""
    # After the body, the only message is a disconnection.
    leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        replies = []
        for answer in answers:
            await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() or (reply := answer.result()) is None:
                raise Refusal(503, STOPPING)
            replies.append(reply)
        return replies
    finally:
        leaving.cancel()
