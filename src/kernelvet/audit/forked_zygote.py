"""A worker's zygote. It is a fork of the new worker, which has done the slow imports and has seen no seed yet."""

from __future__ import annotations

import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

from kernelvet.runner import spawn, zygote


class ForkedZygote(spawn.Zygote):
    def __init__(self, private: Connection) -> None:
        """`private` is the worker's own connection, which no runner may inherit."""
        self._private = private
        super().__init__()

    def _start(self, theirs: socket.socket) -> spawn.Process:
        if not (pid := os.fork()):
            try:
                os.setsid()
                os.dup2(self._log.fileno(), 2)
                for held in (self._private, self._control, self._log):
                    held.close()
                sys.argv[1:] = [str(theirs.detach())]
                zygote.main()
            finally:
                os._exit(1)
        return _Child(pid)


class _Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self, flags: int = os.WNOHANG) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self) -> int | None:
        return self.poll(0)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
