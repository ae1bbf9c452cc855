"""The process that workers are forked from. Like a zygote, it has imported torch and knows no seed and no secret.

Each fork becomes a warden, whose child is the worker. When the worker ends, or the other end of the warden's lifeline
closes for any reason, the warden kills all that the worker started and removes its temporary folder.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import time
from multiprocessing.connection import Connection

import psutil

from kernelvet.audit import worker
from kernelvet.errors import one_line
from kernelvet.runner.preloading import load_worker
from kernelvet.runner.sandbox import linux
from kernelvet.runner.sandbox.scratch import Scratch
from kernelvet.startup import uncollected


def main(descriptor: int) -> None:
    control = socket.socket(fileno=descriptor)
    with uncollected():
        load_worker()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if not os.fork():
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.dup2(1, 2)
                _ward(*descriptors)
            finally:
                os._exit(0)
        for passed in descriptors:
            os.close(passed)
    os._exit(0)


def _ward(connection: int, lifeline: int) -> None:
    linux.prctl(linux.SUBREAPER, 1)
    try:
        scratch = Scratch(None)
    except OSError as error:
        os.write(lifeline, f"has no temporary folder ({one_line(error)})".encode())
        return
    try:
        if not (pid := os.fork()):
            try:
                os.close(lifeline)
                worker.serve(Connection(connection), scratch.path)
            finally:
                os._exit(1)
        os.close(connection)
        while not select.select([lifeline], [], [], 0.2)[0]:
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                ending = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
                os.write(lifeline, ending.encode())
                break
    finally:
        _kill_descendants()
        scratch.remove()


def _kill_descendants() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
