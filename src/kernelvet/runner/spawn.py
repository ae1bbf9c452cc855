"""The judge's handle on the zygote. This module imports no torch, so both processes can import it side by side."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Protocol

from kernelvet.runner.sandbox import environment
from kernelvet.runner.zygote import FORK, REAP, REPLY, REQUEST

_START = "import sys; sys.path.append(sys.argv[2]); from kernelvet.runner.zygote import main; sys.path.pop(); main()"


class ZygoteLost(Exception):
    """No runner can be started."""


class Process(Protocol):
    """What a `Zygote` needs of a `Popen`."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self) -> int | None: ...
    def kill(self) -> None: ...


class Zygote:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self.process = self._start(theirs)

    def _start(self, theirs: socket.socket) -> Process:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(theirs.fileno()), str(Path(__file__).parents[2])],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env=environment.allowed(),
            start_new_session=True,
        )

    def fork(self) -> tuple[int, socket.socket]:
        """The process id of a new runner's keeper, and the socket to it."""
        ours, theirs = socket.socketpair()
        with theirs:
            return self._ask(FORK, 0, [theirs.fileno()]), ours

    def reap(self, pid: int) -> int:
        return self._ask(REAP, pid, [])

    def _ask(self, kind: int, pid: int, descriptors: list[int]) -> int:
        with self._lock:
            try:
                socket.send_fds(self._control, [REQUEST.pack(kind, pid)], descriptors)
                reply = self._control.recv(REPLY.size)
            except OSError:
                reply = b""
            except BaseException:  # An interrupted exchange would leave its reply for the next one.
                self._stop()
                raise
            if len(reply) == REPLY.size:
                return int(REPLY.unpack(reply)[0])
            self._stop()
            self._log.seek(0)
            last_lines = self._log.read().decode(errors="replace").strip().splitlines()
            raise ZygoteLost(f"the runners' parent process ended: {last_lines[-1] if last_lines else 'no message'}")

    def _stop(self) -> None:
        self.process.kill()
        self.process.wait()


_shared: Zygote | None = None
_starting = threading.Lock()


def adopt(started: Zygote) -> None:
    """Make it this process's zygote."""
    global _shared
    with _starting:
        _shared = started


def zygote() -> Zygote:
    """This process's zygote, started on first use. It ends when this process does."""
    global _shared
    with _starting:
        if _shared is None or _shared.owner != os.getpid() or _shared.process.poll() is not None:
            _shared = Zygote()
        return _shared
