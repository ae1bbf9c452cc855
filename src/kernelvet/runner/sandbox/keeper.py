"""The zygote's fork. It starts a confined runner, ends all that the runner started, and then ends as the runner did."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

import psutil

from kernelvet.runner import sanitizer, wire
from kernelvet.runner.sandbox import landlock, linux, mounts, namespaces, privileges, seccomp

_SIGNALS = {signal.SIGTERM, signal.SIGCHLD}


class _Layers:
    """Puts on the layers that the judge asked for. One that is refused may be half on, so the judge starts again."""

    def __init__(self, connection: socket.socket, wanted: list[str]) -> None:
        self.connection, self.wanted = connection, wanted

    def put(self, names: str, step: Callable[[], Any]) -> Any:
        """Take the step if any of the named layers is wanted."""
        if not (needing := [name for name in names.split() if name in self.wanted]):
            return None
        try:
            return step()
        except OSError as error:
            wire.send(self.connection.sendall, {"refused": dict.fromkeys(needing, str(error))})
            os._exit(1)


def keep(connection: socket.socket, serve: Callable[[socket.socket], None]) -> NoReturn:
    def read_into(data: memoryview) -> None:
        if connection.recv_into(data, len(data), socket.MSG_WAITALL) < len(data):
            os._exit(1)

    zygote = os.getppid()
    plan = wire.receive(read_into)
    layers = _Layers(connection, plan["layers"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    own_users = bool(layers.put("mounts pids network ipc", namespaces.gain_rights))
    layers.put("pids", namespaces.own_pids)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    linux.prctl(linux.PARENT_DEATH_SIGNAL, signal.SIGTERM)
    linux.prctl(linux.SUBREAPER, 1)
    if os.getppid() != zygote:
        os._exit(1)
    init, lifeline = layers.put("pids", lambda: _start_init(connection)) or (0, None)
    if not (runner := os.fork()):
        if lifeline is not None:
            os.close(lifeline)
        os.setsid()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        _confine(plan, layers, own_users)
        linux.prctl(linux.PARENT_DEATH_SIGNAL, signal.SIGKILL)
        wire.send(connection.sendall, {"refused": {}, "init": init, "signals_scoped": landlock.scopes_signals()})
        if plan["command"]:
            sanitizer.become(plan["command"], plan["environment"], connection)
        serve(connection)
        os._exit(1)
    connection.close()
    _end_as(_outlive(runner, init))


def _start_init(connection: socket.socket) -> tuple[int, int]:
    """Process 1 is deaf to most signals, so it is not the runner. It lasts while the keeper holds the lifeline."""
    theirs, lifeline = os.pipe()
    if not (pid := os.fork()):
        connection.close()
        os.close(lifeline)
        linux.prctl(linux.DUMPABLE, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.read(theirs, 1)
        os._exit(0)
    os.close(theirs)
    return pid, lifeline


def _confine(plan: dict[str, Any], layers: _Layers, own_users: bool) -> None:
    view, scratch = plan["view"], plan["scratch"]
    own_pids, own_mounts = "pids" in layers.wanted, "mounts" in layers.wanted
    layers.put("network", namespaces.own_network)
    layers.put("ipc", namespaces.own_ipc)
    layers.put("mounts pids", mounts.detach)
    layers.put("pids", mounts.own_proc)
    layers.put("limits", lambda: privileges.limit(own_users, own_pids))
    private = layers.put("mounts", lambda: mounts.arrange(view, scratch)) or []
    os.chdir(scratch)  # The old working folder is a way round the mounts.
    layers.put("privileges", privileges.drop)
    layers.put("privileges", _read_own_code)
    unhidden = {} if own_mounts else view
    layers.put("landlock", lambda: landlock.restrict(unhidden, [scratch, *private], own_pids, own_mounts))
    layers.put("seccomp", lambda: seccomp.restrict("network" in layers.wanted))
    tempfile.tempdir = None
    sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in plan["environment"]


def _read_own_code() -> None:
    """Root without capabilities cannot read an installation that is private to another user."""
    for path in (tempfile.__file__, psutil.__file__, __file__):
        open(path, "rb").close()


def _outlive(runner: int, init: int) -> int:
    """Wait until the runner ends or the zygote says so, kill what is left, and give the runner's exit code."""
    codes: dict[int, int] = {}

    def collect() -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in (runner, init):
                    codes.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            return False
        return True

    while runner not in codes and signal.sigwait(_SIGNALS) == signal.SIGCHLD:
        collect()
    for pid in {runner, init} - {0, *codes}:
        os.kill(pid, signal.SIGKILL)
    while collect():
        if runner in codes and not init:
            for orphan in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    orphan.kill()
        signal.sigtimedwait({signal.SIGCHLD}, 0.02)
    return codes[runner]


def _end_as(code: int) -> NoReturn:
    if code < 0:
        linux.prctl(linux.DUMPABLE, 0)
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        os.kill(os.getpid(), -code)
    os._exit(max(code, 0))
