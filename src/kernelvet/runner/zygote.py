"""The process that runners are forked from. It has imported torch and triton, and never touches CUDA or a candidate.

It is a fresh interpreter, not a fork of the judge, so a runner inherits no expected output, no seed and no secret
of the environment.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import sys
import time

from kernelvet.runner.preloading import load_worker
from kernelvet.startup import uncollected

FORK, REAP = 0, 1
REQUEST = struct.Struct("<Bq")
REPLY = struct.Struct("<q")
_PATIENCE_SECONDS = 30


def _serve(control: socket.socket) -> None:
    with uncollected():
        worker = load_worker()
    from kernelvet.runner.sandbox.keeper import keep

    runners: set[int] = set()
    try:
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, REQUEST.size, 1)
            if not request:
                return
            kind, pid = REQUEST.unpack(request)
            if kind == REAP:
                runners.discard(pid)
                control.sendall(REPLY.pack(_reap(pid)))
                continue
            if not (pid := os.fork()):
                try:
                    control.close()
                    os.setsid()
                    keep(socket.socket(fileno=descriptors[0]), worker.serve)
                finally:
                    os._exit(1)
            os.close(descriptors[0])
            runners.add(pid)
            control.sendall(REPLY.pack(pid))
    finally:
        for pid in runners:
            _reap(pid)


def _reap(pid: int) -> int:
    """Have a keeper end its runner. A runner that had already ended keeps its own exit code."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    os.kill(pid, signal.SIGTERM)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        os.kill(pid, signal.SIGCONT if time.monotonic() < deadline else signal.SIGKILL)
        time.sleep(0.002)
    return os.waitstatus_to_exitcode(ended[1])


def main() -> None:
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
