"""A runner's own mounts: all read-only or covered, but for its scratch folder and a private /tmp and /dev/shm."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import struct
from pathlib import Path

from kernelvet.runner.sandbox import linux, namespaces
from kernelvet.runner.sandbox.view import View

_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 2, 4, 8, 32, 4096, 16384, 2**18
_MOUNT_SETATTR, _CURRENT_FOLDER, _WHOLE_TREE = 442, -100, 0x8000
_COVER = "size=1g,nr_inodes=65536,mode=755"
_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


def _mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    linux.call("mount", source, target, kind, flags, options)


def detach() -> None:
    """Nothing mounted after this shows outside."""
    namespaces.own_mounts()
    _mount(None, "/", None, _RECURSIVE | _PRIVATE)


def own_proc() -> None:
    _mount("proc", "/proc", "proc", _NO_SUID | _NO_DEVICES | _NO_EXEC)


def arrange(view: View, scratch: str) -> list[str]:
    """Gives the temporary folders, which are the runner's alone."""
    temporary = [os.path.realpath("/tmp"), "/dev/shm"]
    _apply(dict(sorted({**view, **dict.fromkeys(temporary, False), scratch: True}.items())))
    for name, descriptor in _LINKS.items():
        os.symlink(f"/proc/self/fd{descriptor}", f"/dev/{name}")
    # CUDA names its threads through /proc, which so stays writable. Root needs no capability to write the rest of it.
    for entry in list(os.scandir("/proc")):
        if not entry.name.isdigit() and not entry.is_symlink() and (entry.is_dir() or entry.stat().st_mode & 0o222):
            _mount(entry.path, entry.path, None, _BIND | _RECURSIVE)
    _freeze()
    for path in (scratch, "/proc", *temporary):
        _remount(path, 0)
    return temporary


def _apply(view: View) -> None:
    with contextlib.ExitStack() as stack:
        handles = {}
        for path in filter(view.get, view):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                handles[path] = os.open(path, os.O_PATH)
                stack.callback(os.close, handles[path])
        for path, visible in view.items():
            if path in handles:
                source = f"/proc/self/fd/{handles[path]}"
                os.makedirs(path if os.path.isdir(source) else os.path.dirname(path), exist_ok=True)
                if not os.path.exists(path):
                    Path(path).touch()
                _mount(source, path, None, _BIND | _RECURSIVE)
            elif not visible and os.path.isfile(path):
                _mount(os.devnull, path, None, _BIND)
            elif not visible:
                os.makedirs(path, exist_ok=True)
                _mount("tmpfs", path, "tmpfs", _NO_SUID, _COVER)


def _freeze() -> None:
    try:
        change = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        linux.call("syscall", _MOUNT_SETATTR, _CURRENT_FOLDER, "/", _WHOLE_TREE, change, len(change))
    except OSError:  # Before Linux 5.12, and on gVisor.
        _freeze_each()


def _freeze_each() -> None:
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        path = os.fsdecode(re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), line.split(b" ")[4]))
        try:
            _remount(path, _READ_ONLY)
        except OSError as error:  # A covered mount is out of reach.
            covered = error.errno == errno.EINVAL and not os.path.ismount(path)
            if not covered and error.errno not in (errno.ENOENT, errno.EACCES):
                raise


def _remount(path: str, flags: int) -> None:
    """A user namespace may not clear the flags that a mount came with."""
    kept = os.statvfs(path).f_flag & (_NO_SUID | _NO_DEVICES | _NO_EXEC)
    _mount(None, path, None, _REMOUNT | _BIND | kept | flags)
