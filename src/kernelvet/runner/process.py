"""The judge's side of a runner: start it, hold it to its limits, and replace it when it dies."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from kernelvet.runner import wire
from kernelvet.runner.execution import Execution, parse
from kernelvet.runner.spawn import Zygote, ZygoteLost, runner_environment, zygote
from kernelvet.task.candidate import Candidate

PROTECTIONS = ("network", "files", "home", "environment", "processes", "caches", "privileges", "limits")

_POLL_SECONDS = 0.1
_START_SECONDS = 120.0
_BYTES_PER_SECOND = 50e6  # the slowest transfer that is not counted as a hang


@dataclass(frozen=True)
class Limits:
    seconds: float  # for one request, compiling aside
    compile_seconds: float
    memory: int  # resident bytes of the runner and its children
    payload: int = 0  # tensor bytes that the request and its reply should hold


class _Stopped(Exception):
    def __init__(self, execution: Execution | None = None) -> None:
        """With no execution, the runner has ended by itself."""
        self.execution = execution


class Runner:
    def __init__(
        self, candidate: Candidate, device: str, arch: int | None, confine: bool = True, sanitize: bool = False
    ) -> None:
        self._scratch = tempfile.mkdtemp(prefix="kernelvet-")
        self._setup = {"device": device, "arch": arch, "scratch": self._scratch}
        source = candidate.source
        self._candidate = {
            "code": source.code if source else None,
            "folder": str(source.path.parent) if source and source.path else None,
            "entry": candidate.entry,
            "pickled": candidate.pickled,
        }
        self._link: _Link | None = None
        self.hangs = 0
        self.protections: list[str] = []

    def sanitizer_errors(self) -> list[str]:
        return []

    def load(self, limits: Limits) -> Execution:
        """Start a runner and import the candidate in it."""
        self._end()
        try:
            self._link = _Link(zygote())
        except ZygoteLost as error:
            return Execution("internal", str(error))
        process = {"environment": runner_environment(), "path": list(sys.path), "cwd": os.getcwd()}
        started = self._exchange({**self._setup, **process}, Limits(_START_SECONDS, 0, sys.maxsize), 0)
        if started.status != "ok":  # No code of the candidate's has run yet.
            self._end()
            return Execution("internal" if started.status == "crashed" else started.status, started.message)
        loaded = self._exchange({"do": "load", **self._candidate}, limits, 0)
        if loaded.status != "ok":
            self._end()
        return loaded

    def ask(self, request: dict[str, Any], limits: Limits, loading: Limits) -> Execution:
        if self._link is None and (loaded := self.load(loading)).status != "ok":
            return Execution("unjudged", f"a new runner did not start: {loaded.message}")
        return self._exchange(request, limits, len(request.get("calls", ())))

    def _exchange(self, request: dict[str, Any], limits: Limits, calls: int) -> Execution:
        assert self._link is not None
        try:
            execution = parse(self._link.exchange(request, limits), calls)
        except wire.Garbled as error:
            execution = Execution("crashed", f"sends the judge a message that cannot be read: {error}")
        except _Stopped as stop:
            self.hangs += stop.execution is not None and stop.execution.status == "crashed"
            execution = stop.execution or _ended(self._end())
        if execution.status in ("crashed", "internal") or (self._link and self._link.overran):
            self._end()
        return execution

    def _end(self) -> int | None:
        link, self._link = self._link, None
        code = link.end() if link else None
        for lock in Path(self._scratch).glob("*/lock"):  # The next runner would wait for a killed build forever.
            lock.unlink(missing_ok=True)
        return code

    def close(self) -> None:
        self._end()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _ended(code: int | None) -> Execution:
    if code is None:
        return Execution("crashed", "ends its process")
    if code >= 0:
        return Execution("crashed", f"exits its process with status {code}", exited=True)
    return Execution("crashed", f"crashes its process ({signal.strsignal(-code) or f'signal {-code}'})")


class _Link:
    """The socket to one runner. Every wait on it watches the clock and the runner's memory."""

    def __init__(self, parent: Zygote) -> None:
        self._parent = parent
        self._pid, self._socket = parent.fork()
        self._socket.setblocking(False)
        self._process = psutil.Process(self._pid)
        self.overran = False

    def exchange(self, request: dict[str, Any], limits: Limits) -> Any:
        self._limits = limits
        self._left = {False: limits.seconds + limits.payload / _BYTES_PER_SECOND, True: limits.compile_seconds}
        self._compiling = False
        self._clock = self._inspected = time.monotonic()
        wire.send(self._write, request, pickles=True)
        while True:
            message = wire.receive(self._read_into, limit=4 * limits.payload + 2**28)
            self._watch()
            if type(message) is not bool:
                return message
            self._compiling = message

    def _write(self, data: memoryview) -> None:
        self._transfer(data, self._socket.send, select.POLLOUT)

    def _read_into(self, data: memoryview) -> None:
        self._transfer(data, self._socket.recv_into, select.POLLIN)

    def _transfer(self, data: memoryview, move: Callable[[memoryview], int], event: int) -> None:
        poll = select.poll()
        poll.register(self._socket, event)
        while len(data):
            try:
                moved = move(data)
            except BlockingIOError:
                # A child of the runner can hold the socket open after the runner has ended.
                if not poll.poll(_POLL_SECONDS * 1000) and not self._alive():
                    raise _Stopped from None
                self._watch()
                continue
            except ConnectionError:
                moved = 0
            if not moved:
                self._await_exit()
                raise _Stopped
            data = data[moved:]

    def _alive(self) -> bool:
        try:
            return bool(self._process.status() != psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return False

    def _await_exit(self) -> None:
        """The socket closes a moment before the exit code is set."""
        deadline = time.monotonic() + 2
        while self._alive() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _watch(self) -> None:
        now = time.monotonic()
        self._left[self._compiling] -= now - self._clock
        self._clock = now
        if self._left[self._compiling] < 0:
            self.overran = True
            if self._compiling:
                raise _Stopped(Execution("unjudged", f"compiling took over {self._limits.compile_seconds:g} s"))
            raise _Stopped(Execution("crashed", f"hangs: no result within {self._limits.seconds:g} s"))
        if now - self._inspected < _POLL_SECONDS:
            return
        self._inspected = now
        if sum(map(_resident, self._family())) > self._limits.memory + 4 * self._limits.payload:
            self.overran = True
            limit = f"the limit of {self._limits.memory / 2**30:g} GiB of host memory"
            if self._compiling:
                raise _Stopped(Execution("unjudged", f"compiling went past {limit}"))
            raise _Stopped(Execution("crashed", f"goes past {limit}"))

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.Error:
            return []

    def end(self) -> int | None:
        for child in self._family()[1:]:
            with contextlib.suppress(psutil.Error):
                child.kill()
        try:
            return self._parent.reap(self._pid)
        except ZygoteLost:
            return None
        finally:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()


def _resident(process: psutil.Process) -> int:
    """Mapped libraries are left out: CUDA's alone are gigabytes."""
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - memory.shared)
