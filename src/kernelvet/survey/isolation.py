"""Each task runs in a fork of its own, so that whatever it does costs no other task its result."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from kernelvet.survey.result import Result, Settings

Steps = Callable[[], Iterable[Mapping[str, Any]]]

_SET_PARENT_DEATH_SIGNAL = 1
_GLANCE = 0.05  # seconds between looks at the limits


def isolated(path: str, steps: Steps, settings: Settings) -> Result:
    """The result made of the fields that `steps` yields within the limits."""
    started = time.monotonic()
    ours, theirs = multiprocessing.Pipe(duplex=False)
    if not (pid := os.fork()):
        _serve(theirs, steps)
    theirs.close()
    fields: dict[str, Any] = {}
    try:
        limit = _collect(pid, ours, fields, started + settings.time_limit, settings)
    finally:
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        ours.close()
    if limit:
        fields.update(stopped="inconclusive", error=limit)
    elif not fields.pop("done", False):
        # Only the system, when it is short of memory, kills a process so.
        fields.update(stopped="inconclusive" if code == -signal.SIGKILL else "unusable", error=_ending(code))
    return Result(path, round(time.monotonic() - started, 2), **fields)


def _serve(connection: Connection, steps: Steps) -> NoReturn:
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        for fields in steps():
            connection.send(fields)
        connection.send({"done": True})
    finally:
        os._exit(1)


def _collect(pid: int, pipe: Connection, fields: dict[str, Any], deadline: float, settings: Settings) -> str | None:
    """Gather fields until the child is done or gone. Returns the limit that it passed, if any."""
    child = psutil.Process(pid)
    while True:
        gone = child.status() == psutil.STATUS_ZOMBIE  # A process that it started may hold the pipe open.
        if pipe.poll(_GLANCE):
            try:
                fields.update(pipe.recv())
                gone = False
            except (EOFError, OSError):
                time.sleep(_GLANCE)
        if gone or "done" in fields:
            return None
        if time.monotonic() > deadline:
            return f"not finished within the time limit of {settings.time_limit:g} s"
        if _resident(child) > settings.memory_limit * 2**30:
            return f"needs more than the memory limit of {settings.memory_limit:g} GiB"


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0


def _ending(code: int) -> str:
    return f"ends its process: {signal.strsignal(-code)}" if code < 0 else f"exits with {code}"
