"""A runner's own users, processes, network and System V objects."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import struct
from pathlib import Path

from kernelvet.runner.sandbox import linux

_MOUNTS, _IPC, _USERS, _PIDS, _NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_SYS_ADMIN = 21
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def gain_rights() -> bool:
    """Enter a user namespace, under the same ids, unless this process may already make the others."""
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    if capabilities and int(capabilities[1], 16) >> _SYS_ADMIN & 1:
        return False
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", _USERS)
    with contextlib.suppress(FileNotFoundError):
        linux.write("/proc/self/setgroups", "deny")
    linux.write("/proc/self/uid_map", f"{user} {user} 1")
    linux.write("/proc/self/gid_map", f"{group} {group} 1")
    return True


def own_pids() -> None:
    """For this process's children. When the first of them ends, the kernel kills the rest."""
    linux.call("unshare", _PIDS)


def own_mounts() -> None:
    linux.call("unshare", _MOUNTS)


def own_ipc() -> None:
    linux.call("unshare", _IPC)


def own_network() -> None:
    """It has only a loopback of its own, which compute-sanitizer talks over."""
    linux.call("unshare", _NETWORK)
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
