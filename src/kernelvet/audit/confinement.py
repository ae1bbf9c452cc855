"""Confining a worker, which runs references, so that its runners can still put on every layer of their own.

It keeps the machine's process ids, by which it watches its runners. Landlock forbids mounts, so it is only for machines
that allow no namespaces.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from kernelvet.runner.sandbox import environment, landlock, linux, mounts, namespaces, seccomp, view

# The first under which CUDA works and runners lose nothing is used.
CHOICES: tuple[tuple[str, ...], ...] = (
    ("namespaces", "privileges", "seccomp"),
    ("namespaces",),
    ("landlock", "privileges", "seccomp"),
    ("privileges", "seccomp"),
    (),
)
PROTECTIONS = ("network", "files", "home", "environment", "privileges")

_BIND = 4096
_SET_FILE_CAPABILITIES = 31
_CAPABILITIES_VERSION = 0x20080522


def protections(layers: Collection[str]) -> list[str]:
    files = "namespaces" in layers or "landlock" in layers
    holds = {"network": files or "seccomp" in layers, "files": files, "home": files, "environment": True}
    return [name for name in PROTECTIONS if holds.get(name, name in layers)]


def visible(seen: view.View, path: str) -> bool:
    return next((seen[above] for above in reversed(seen) if view.within(path, above)), True)


def enter(layers: Collection[str], folder: Path, readable: Iterable[str], sandbox: bool) -> None:
    """Raises OSError if the kernel refuses a layer. The process is then of no further use."""
    seen = view.plan([str(folder), *readable]) if layers else {}
    if "namespaces" in layers:
        _own_namespaces(seen, str(folder))
    if "privileges" in layers:
        _drop_privileges()
    if "landlock" in layers:
        landlock.restrict(seen, [str(folder)], True, True)
    if "seccomp" in layers:
        seccomp.restrict("namespaces" in layers)
    if sandbox:  # A runner's view is planned from these two, and must hide the user's home as a plain check's does.
        os.environ.update(
            {k: v for k, v in environment.confined(folder).items() if k not in ("HOME", "PYTHONUSERBASE")}
        )
        sys.dont_write_bytecode = True
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder / ".tmp")


def _own_namespaces(seen: view.View, folder: str) -> None:
    here = os.getcwd()
    if not visible(seen, here):
        seen = {**seen, here: False}  # Relative paths need it to exist.
    namespaces.gain_rights()
    namespaces.own_network()
    namespaces.own_ipc()
    mounts.detach()
    mounts.arrange(seen, folder)
    # Linux lets a runner mount its own /proc only if a whole one is mounted already. This one is out of reach.
    with contextlib.suppress(OSError):
        os.makedirs("/dev/shm/.covered/proc")
        linux.call("mount", "/proc", "/dev/shm/.covered/proc", None, _BIND, None)
        linux.call("mount", "tmpfs", "/dev/shm/.covered", "tmpfs", 0, "size=4k")
    os.chdir(here)  # The old working folder is a way round the mounts.


def _drop_privileges() -> None:
    """Root keeps the one capability without which a runner of root's gets no user namespace."""
    header, sets = struct.pack("Ii", _CAPABILITIES_VERSION, 0), struct.Struct("6I")
    linux.prctl(linux.NO_NEW_PRIVILEGES, 1)
    for capability in set(range(64)) - {_SET_FILE_CAPABILITIES}:
        with contextlib.suppress(OSError):
            linux.prctl(linux.DROP_BOUND, capability)
    kept = (os.geteuid() == 0) << _SET_FILE_CAPABILITIES
    try:
        linux.call("capset", header, sets.pack(kept, kept, 0, 0, 0, 0))
    except PermissionError:  # It did not have that one.
        linux.call("capset", header, bytes(sets.size))
