"""Workers on this machine. This module imports no torch, so that the nursery can import it meanwhile."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from kernelvet.audit import confinement, machine
from kernelvet.audit.crew import JUDGING, Lost, Unavailable
from kernelvet.audit.item import Item, Settings
from kernelvet.audit.row import Row
from kernelvet.audit.worker import Plan
from kernelvet.errors import UsageError
from kernelvet.runner.sandbox import environment, layers, view

GRACE_SECONDS = 1200.0  # past a kernel's limit, for the builds and judgements that may be under way

_IMPORT_SECONDS, _START_SECONDS, _STALL_SECONDS, _END_SECONDS = 600, 120, 60, 30
_LARGEST_REPLY = 2**26
_START = "import sys; sys.path[:] = sys.argv[2:]; from kernelvet.audit.nursery import main; main(int(sys.argv[1]))"


class Pool:
    def __init__(self, sandbox: bool, judging: str = JUDGING, gpus: str | None = None) -> None:
        """`gpus` stands for this process's CUDA_VISIBLE_DEVICES."""
        if not sys.platform.startswith("linux"):
            raise UsageError(f"kernelvet runs on Linux, as Triton does; this is {sys.platform}")
        self.judging = judging
        self._environment = environment.allowed() if sandbox else environment.whole()
        self._environment |= {} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus}
        self._lock, self._comparing = threading.Lock(), threading.Lock()
        self._processes: set[_Process] = set()
        self._closed = False
        self._settled: tuple[tuple[str, ...], str] | None = None if sandbox else ((), "")
        self._unconfined: list[str] | None = None
        self._start_nursery()
        self._gpus = machine.Gpus(self._environment)

    def _start_nursery(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._nursery = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=self._environment | {"TMPDIR": tempfile.gettempdir()},
                start_new_session=True,
            )

    def _end_nursery(self) -> None:
        self._nursery.kill()
        self._nursery.wait()
        self._control.close()
        self._log.close()

    def has_gpu(self) -> bool:
        import torch

        return bool(torch.version.cuda and self._gpus.free())

    def workers(self, settings: Settings, jobs: int | None, readable: Sequence[str]) -> list[LocalWorker]:
        memory = machine.memory()
        free = self._gpus.free() if settings.device == "cuda" else {}
        gpus = machine.share(machine.cores(), memory, free, jobs, settings.gates)
        return [LocalWorker(self, settings, gpu, machine.keepable(memory, len(gpus)), readable) for gpu in gpus]

    def start(self, plan: Plan) -> tuple[_Process, str]:
        """A worker that is confined as far as the machine allows, and a remark on what it lacks.

        Once one has started, no layer is given up, so spoiling a start gains nothing.
        """
        cause = ""
        for choice in confinement.CHOICES:
            if self._settled:
                return self._fork(replace(plan, layers=self._settled[0]))[0], self._settled[1]
            try:
                process, protections = self._fork(replace(plan, layers=choice, trial=bool(choice)))
            except Unavailable as error:
                if not choice:
                    raise
                cause = cause or str(error)
                continue
            try:
                if choice and (lost := self._lacking(plan, protections)):
                    raise Unavailable(f"runners would lose {', '.join(lost)}")
            except Unavailable as error:
                process.end()
                cause = cause or str(error)
                continue
            missing = [name for name in confinement.PROTECTIONS if name not in confinement.protections(choice)]
            remark = f"References ran without these protections: {', '.join(missing)} ({cause})." if missing else ""
            self._settled = self._settled or (choice, remark)
            return process, remark
        raise AssertionError("the last choice has no layers")

    def _lacking(self, plan: Plan, protections: list[str]) -> list[str]:
        """Those that the runners of a plain check have beyond these."""
        if len(protections) == len(layers.PROTECTIONS):
            return []
        with self._comparing:
            if self._unconfined is None:
                process, self._unconfined = self._fork(replace(plan, trial=True))
                process.end()
        return [name for name in self._unconfined if name not in protections]

    def _fork(self, plan: Plan) -> tuple[_Process, list[str]]:
        with self._lock:
            if self._closed:
                raise Unavailable("the workers were shut down")
            if self._nursery.poll() is not None:
                self._end_nursery()
                self._start_nursery()
            process = _Process(self._control)
            self._processes = {process, *(other for other in self._processes if not other.ended)}
        try:
            process.ask(None, _IMPORT_SECONDS)
            return process, process.ask(plan, _START_SECONDS)["protections"]
        except Lost as error:
            with self._lock:
                failed = not self._closed and self._nursery.poll()
                said = os.pread(self._log.fileno(), 2**20, 0).decode(errors="replace").splitlines() if failed else []
            raise Unavailable(said[-1] if said else f"a new worker {error}") from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._end_nursery()
        self._gpus.close()
        for process in self._processes:
            process.cut()
        for process in self._processes:
            process.end()


class LocalWorker:
    def __init__(self, pool: Pool, settings: Settings, gpu: str, memory: int, readable: Sequence[str]) -> None:
        self.place, self.remark = gpu, ""
        self._pool, self._settings = pool, settings
        folders = tuple(map(os.path.abspath, readable))
        self._plan = Plan(settings.device, gpu, memory, pool.judging, settings.sandbox, (), folders, False)
        self._process: _Process | None = None
        self._seen: view.View = {}

    def start(self) -> None:
        self.rest()
        self._process, self.remark = self._pool.start(self._plan)
        self._seen = view.plan(self._plan.readable) if self._settings.sandbox else {}

    def judge(self, item: Item, earlier: Row | None, alone: bool) -> Row | None:
        if item.paths and not all(map(os.path.isfile, item.paths)):  # as on another node of a cluster
            item = replace(item, paths=None)
        if unseen := self._unseen(item.paths or ()):
            self._plan = replace(self._plan, readable=(*self._plan.readable[:64], *unseen))
            self.start()
        if not self._process or self._process.gone():
            raise Unavailable("a worker ended while it was idle")
        patience = self._settings.kernel_limit + 5 * self._settings.timeout + GRACE_SECONDS
        reply = self._process.ask((item, self._settings, earlier, alone), patience)
        if "full" in reply:
            raise UsageError(f"the disk that holds {reply['full']} is full; free it or set TMPDIR, and run again")
        return reply.get("row")

    def _unseen(self, paths: Sequence[str]) -> list[str]:
        """The folders of these files, if the worker's view hides one."""
        files = [form(path) for path in paths for form in (os.path.abspath, os.path.realpath)]
        hidden = not all(confinement.visible(self._seen, file) for file in files)
        return list(dict.fromkeys(map(os.path.dirname, files))) if hidden else []

    def rest(self) -> None:
        if self._process:
            self._process.end()

    def interrupt(self) -> None:
        if self._process:
            self._process.cut()


class _Process:
    """The connection to one worker, and the lifeline of its warden."""

    def __init__(self, nursery: socket.socket) -> None:
        (ours, theirs), (self._lifeline, wardens) = socket.socketpair(), socket.socketpair()
        with theirs, wardens, contextlib.suppress(OSError):  # Then the first wait sees them closed.
            socket.send_fds(nursery, [b"."], [theirs.fileno(), wardens.fileno()])
        for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # for one that stops in the middle of a message
            ours.setsockopt(socket.SOL_SOCKET, direction, struct.pack("ll", _STALL_SECONDS, 0))
        self._connection = Connection(ours.detach())
        self._using = threading.RLock()
        self.ended = False

    def ask(self, request: object, seconds: float) -> dict[str, Any]:
        with self._using:
            try:
                if request is not None:
                    self._connection.send(request)
                if not (ready := wait([self._connection, self._lifeline], seconds)):
                    ending = f"was silent for {seconds:g} s"
                elif self._connection not in ready:
                    raise EOFError
                elif "failed" in (reply := dict(json.loads(self._connection.recv_bytes(_LARGEST_REPLY)))):
                    ending = f"failed with {reply['failed']}"
                else:
                    return reply
            except (OSError, EOFError, ValueError, TypeError):
                told = not self.ended and wait([self._lifeline], 1) and self._lifeline.recv(1024)
                ending = told.decode(errors="replace") if told else "broke off"
            self.end()
        raise Lost(ending)

    def gone(self) -> bool:
        with self._using:
            return self.ended or bool(wait([self._connection, self._lifeline], 0))

    def cut(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def end(self) -> None:
        """Returns once nothing of it is left."""
        self.cut()
        with self._using:
            if not self.ended:
                self.ended = True
                with self._connection, self._lifeline, contextlib.suppress(OSError):
                    self._lifeline.settimeout(_END_SECONDS)
                    while self._lifeline.recv(1024):
                        pass
