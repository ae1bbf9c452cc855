"""System calls that Python does not wrap."""

from __future__ import annotations

import ctypes
import os
import re

_libc = ctypes.CDLL(None, use_errno=True)

PARENT_DEATH_SIGNAL, DUMPABLE, SECCOMP, DROP_BOUND, SUBREAPER, NO_NEW_PRIVILEGES = 1, 4, 22, 24, 36, 38


def call(function: str, *arguments: object) -> int:
    passed = [
        ctypes.c_long(a) if isinstance(a, int) else os.fsencode(a) if isinstance(a, str) else a for a in arguments
    ]
    if (result := getattr(_libc, function)(*passed)) < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), " ".join([function, *(a for a in arguments if isinstance(a, str))]))
    return int(result)


def prctl(option: int, value: int, pointer: object = 0) -> None:
    call("prctl", option, value, pointer, 0, 0)


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
