"""Landlock, which needs no namespace: what may be read and written, and no tracing of or signals to outsiders."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Iterable, Iterator

from kernelvet.runner.sandbox import linux
from kernelvet.runner.sandbox.view import View, devices, within

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_EXECUTE, _WRITE, _READ, _LIST, _TRUNCATE, _CONNECT = 1, 2, 4, 8, 2**14, 2**16
_FILE_RIGHTS = _EXECUTE | _WRITE | _READ | _TRUNCATE
_ALL_RIGHTS = 2**15 - 1 - _LIST
_SOCKETS_AND_SIGNALS = 3
# The versions that first govern truncating; signals and abstract sockets; and sockets with a path.
_OLDEST, _SCOPES, _SOCKET_PATHS = 3, 6, 9


def version() -> int:
    try:
        return linux.call("syscall", _CREATE, None, 0, 1)
    except OSError:
        return 0


def scopes_signals() -> bool:
    return version() >= _SCOPES


def governs_socket_paths() -> bool:
    return version() >= _SOCKET_PATHS


def restrict(view: View, writable: Iterable[str], own_proc: bool, guarded_proc: bool) -> None:
    """`own_proc`: /proc shows no outsider. `guarded_proc`: only its processes' folders can be written."""
    if version() < _OLDEST:
        raise OSError(errno.ENOSYS, "this kernel has no Landlock that governs truncation")
    handled = _ALL_RIGHTS | (_CONNECT if governs_socket_paths() else 0)
    rules = [(path, handled) for path in writable]
    rules += [(path, _READ | _WRITE | _TRUNCATE) for path in devices()]
    # CUDA does not start unless it can name its threads.
    rules.append(("/proc" if own_proc and guarded_proc else "/proc/self/task", _WRITE | _TRUNCATE))
    if not own_proc:
        general = [name for name in os.listdir("/proc") if not name.isdigit()]
        view = {**view, "/proc": False, **{f"/proc/{name}": True for name in general}}
    hidden = [path for path, visible in view.items() if not visible]
    rules += [(path, _READ | _EXECUTE) for top in ("/", *filter(view.get, view)) for path in _around(top, hidden)]

    attributes = struct.pack("3Q", handled, 0, _SOCKETS_AND_SIGNALS if scopes_signals() else 0)
    ruleset = linux.call("syscall", _CREATE, attributes, len(attributes), 0)
    for path, rights in rules:
        _allow(ruleset, path, rights)
    linux.prctl(linux.NO_NEW_PRIVILEGES, 1)
    linux.call("syscall", _RESTRICT, ruleset, 0)
    os.close(ruleset)


def _around(path: str, hidden: list[str]) -> Iterator[str]:
    """Rules can only allow, so a folder with a hidden part is allowed piece by piece."""
    if not any(within(folder, path) for folder in hidden):
        yield path
    elif path not in hidden:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(path)):
                if not entry.is_symlink():
                    yield from _around(entry.path, hidden)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        handle = os.open(path, os.O_PATH)
    except OSError:
        return
    folder = stat.S_ISDIR(os.fstat(handle).st_mode)
    linux.call(
        "syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights if folder else rights & _FILE_RIGHTS, handle), 0
    )
    if not within(path, "/proc"):  # /proc forgets a file that nothing holds open, and its rule with it.
        os.close(handle)
