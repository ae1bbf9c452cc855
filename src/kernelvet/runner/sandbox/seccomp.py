"""A system call filter: no socket that could reach outside, and none of the user's kernel keyrings."""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import struct

from kernelvet.runner.sandbox import linux

# The audit code, socket, then add_key, request_key and keyctl.
_MACHINES = {"x86_64": (0xC000003E, 41, (248, 249, 250)), "aarch64": (0xC00000B7, 198, (217, 218, 219))}
_IO_URING_SETUP = 425  # A ring makes sockets without a system call.
_FIRST_X32_CALL = 2**30
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _MACHINE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x50000 | errno.EPERM)
_FILTER_MODE = 2


def restrict(own_network: bool) -> None:
    """A network namespace holds in IP and netlink, but not every family: vsock reaches a virtual machine's host."""
    if os.uname().machine not in _MACHINES:
        raise OSError(errno.ENOSYS, f"there is no filter for {os.uname().machine}")
    machine, socket_call, keyring_calls = _MACHINES[os.uname().machine]
    families = [socket.AF_UNIX, *((socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK) if own_network else ())]
    # A jump holds the instructions to skip if it is true, and if it is false.
    program = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, machine), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), _REFUSE]
    for number in (*keyring_calls, _IO_URING_SETUP):
        program += [(_IF_EQUAL, 0, 1, number), _REFUSE]
    program += [(_IF_EQUAL, 1, 0, socket_call), _ALLOW, (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    for family in families:
        program += [(_IF_EQUAL, 0, 1, family), _ALLOW]
    program.append(_REFUSE)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    linux.prctl(linux.NO_NEW_PRIVILEGES, 1)
    linux.prctl(linux.SECCOMP, _FILTER_MODE, struct.pack("HP", len(program), ctypes.addressof(code)))
