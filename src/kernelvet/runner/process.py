"""The judge's side of a runner: start it, hold it to its limits, and replace it when it dies."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from kernelvet.runner import endings, sanitizer, wire
from kernelvet.runner.execution import Execution, parse
from kernelvet.runner.sandbox import choice, environment, usage, view
from kernelvet.runner.sandbox.layers import PROTECTIONS, protections
from kernelvet.runner.sandbox.scratch import Scratch
from kernelvet.runner.spawn import Zygote, ZygoteLost, zygote
from kernelvet.runner.waiting import keeps_to_one_stream
from kernelvet.task.candidate import Candidate

__all__ = ["PROTECTIONS", "Limits", "Runner"]

_POLL_SECONDS = 0.1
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
        self.prebuilt, source = candidate.prebuilt, candidate.source
        self._folder = os.path.abspath(source.path.parent) if source and source.path else None
        self._candidate = {
            "code": source.code if source else None,
            "folder": self._folder,
            "entry": candidate.entry,
            "pickled": candidate.pickled,
        }
        self._withheld = candidate.withheld
        self._device, self._arch, self._confine, self._sanitize = device, arch, confine, sanitize
        self._one_stream = source is not None and not sanitize and keeps_to_one_stream(source.code)
        self._scratch = Scratch(self._folder)
        self._used = False  # Code of the candidate's has had the scratch folder.
        self._link: _Link | None = None
        self._log: sanitizer.Log | None = None
        self._errors: list[str] = []
        self.hangs = 0
        self.protections: list[str] = []  # of PROTECTIONS, those in force; `load` settles them
        self.absent_layers: dict[str, str] = {}  # each mechanism that this machine does not allow, and why

    @property
    def running(self) -> bool:
        return self._link is not None

    def load(self, limits: Limits) -> Execution:
        """Start a runner and import the candidate in it."""
        self._end()
        if self._used and usage.overfull(self._scratch.path):
            self._scratch.remove()
            self._scratch = Scratch(self._folder)
        if self._confine:
            started, chosen = choice.start_confined((self._device, self._sanitize), self._start)
            self.absent_layers = dict(chosen.absent)
        else:
            started = self._start([], choice.START_SECONDS)
        if started.status != "ok":
            return started
        if "caches" in self.protections and not self._used:
            self._scratch.share_start()
        self._used = True
        loaded = self._exchange({"do": "load", **self._candidate}, limits, 0)
        if loaded.status != "ok":
            self._end()
        return loaded

    def _start(self, layers: list[str], seconds: float) -> Execution:
        """All that comes before the candidate's code."""
        self._end()
        scratch = self._scratch.path
        variables = environment.confined(scratch) if self._confine else environment.whole()
        command = None
        if self._sanitize:
            if not (tool := sanitizer.sanitizer_path()):
                return Execution("unjudged", "compute-sanitizer is not installed")
            self._log = sanitizer.Log(scratch / f".sanitizer-{os.urandom(4).hex()}.log")
            command, variables = sanitizer.command(tool, self._log.path), sanitizer.environment(variables)
        readable = view.plan(filter(None, (str(scratch), self._folder)), *self._withheld) if layers else {}
        plan = {"layers": layers, "view": readable, "command": command}
        common = {"scratch": str(scratch), "environment": variables}
        limits = Limits(seconds, 0, sys.maxsize)
        try:
            self._link = _Link(zygote(), scratch)
            confined = self._link.exchange({**plan, **common}, limits)  # The last message that is sure to be ours.
        except ZygoteLost as error:
            return Execution("internal", str(error))
        except _Stopped as stop:
            code = self._end()
            return Execution("internal", f"the runner did not start: it {(stop.execution or _ended(code)).message}")
        if confined["refused"]:
            self._end()
            raise choice.Refused(confined["refused"])
        self._link.usage.init = confined["init"]
        cwd = str(self._scratch.work) if self._confine else os.getcwd()
        setup = {"device": self._device, "arch": self._arch, "path": list(map(os.path.abspath, sys.path)), "cwd": cwd}
        setup["one_stream"] = self._one_stream
        log, hangs = self._log, self.hangs
        started = self._exchange({**setup, **common}, limits, 0)
        self.hangs = hangs
        if started.status == "ok":
            self.protections = protections(layers, confined["signals_scoped"])
            return started
        self._end()
        if log and (complaint := log.complaint()):
            return Execution("internal", f"compute-sanitizer cannot run here ({complaint})")
        return Execution("internal" if started.status == "crashed" else started.status, started.message)

    def ask(self, request: dict[str, Any], limits: Limits, loading: Limits) -> Execution:
        if self._link is None and (loaded := self.load(loading)).status != "ok":
            return Execution("unjudged", f"a new runner did not start: {loaded.message}")
        execution = self._exchange(request, limits, len(request.get("calls", ())))
        if execution.other_stream and self._one_stream:
            self._one_stream = False
            self._end()
            return self.ask(request, limits, loading)
        return execution

    def _exchange(self, request: dict[str, Any], limits: Limits, calls: int) -> Execution:
        assert self._link is not None
        try:
            execution = replace(parse(self._link.exchange(request, limits), calls), seconds=self._link.seconds)
        except wire.Garbled as error:
            execution = Execution("crashed", f"sends the judge a message that cannot be read: {error}")
        except _Stopped as stop:
            self.hangs += stop.execution is not None and stop.execution.status == "crashed"
            execution = stop.execution or self._ending()
        if execution.status in ("crashed", "internal") or (self._link and self._link.overran):
            self._end()
        return execution

    def sanitizer_errors(self) -> list[str]:
        """Those logged since the last call, a line each."""
        errors, self._errors = self._errors + (self._log.errors() if self._log else []), []
        return errors

    def _ending(self) -> Execution:
        code = self._end()
        return _ended(None if self._sanitize else code)  # The tool's exit code is not the runner's.

    def _end(self) -> int | None:
        link, self._link = self._link, None
        if link and self._log and not link.overran:  # Killing the tool could lose the end of its log.
            link.hang_up()
        self._errors, self._log = self.sanitizer_errors(), None
        code = link.end() if link else None
        self._scratch.unlock()
        return code

    def stop(self) -> None:
        """The next request starts another runner, with the same compile caches."""
        self._end()

    def close(self) -> None:
        self._end()
        self._scratch.remove()


def _ended(code: int | None) -> Execution:
    if code is None:
        return Execution("crashed", "ends its process")
    if code >= 0:
        return Execution("crashed", f"exits its process with status {code}", exited=True)
    return Execution("crashed", f"crashes its process ({signal.strsignal(-code) or f'signal {-code}'})")


class _Link:
    """The socket to one runner. Every wait on it watches the clock and what the runner takes."""

    def __init__(self, parent: Zygote, scratch: Path) -> None:
        self._parent = parent
        self._pid, self._socket = parent.fork()
        self._socket.setblocking(False)
        self._process = psutil.Process(self._pid)
        self.usage = usage.Usage(self._process, scratch)
        self.overran = False
        self.seconds = 0.0  # from the last request to its reply

    def exchange(self, request: dict[str, Any], limits: Limits) -> Any:
        self._limits = limits
        self._left = {False: limits.seconds + limits.payload / _BYTES_PER_SECOND, True: limits.compile_seconds}
        self._compiling = False
        self._clock = time.monotonic()
        started = time.perf_counter()
        wire.send(self._write, request, pickles=True)
        while True:
            message = wire.receive(self._read_into, limit=4 * limits.payload + 2**28)
            self.seconds = time.perf_counter() - started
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

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._await_exit(10)

    def _await_exit(self, seconds: float = 2) -> None:
        """The socket closes a moment before the exit code is set."""
        deadline = time.monotonic() + seconds
        while self._alive() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _watch(self) -> None:
        now = time.monotonic()
        self._left[self._compiling] -= now - self._clock
        self._clock = now
        if self._left[self._compiling] < 0:
            self.overran = True
            if self._compiling:
                message = f"compiling took over {self._limits.compile_seconds:g} s"
                raise _Stopped(Execution("unjudged", message, slow_to_compile=True))
            raise _Stopped(Execution("crashed", f"{endings.HANGS}: no result within {self._limits.seconds:g} s"))
        if limit := self.usage.excess(self._limits.memory, 4 * self._limits.payload):
            self.overran = True
            if self._compiling:
                raise _Stopped(Execution("unjudged", f"compiling went past {limit}"))
            raise _Stopped(Execution("crashed", f"{endings.PAST_A_LIMIT} {limit}"))

    def end(self) -> int | None:
        try:
            return self._parent.reap(self._pid)
        except ZygoteLost:
            return None
        finally:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
