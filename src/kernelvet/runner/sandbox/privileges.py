"""Giving up capabilities, and the limits that the kernel enforces. Address space has none: CUDA reserves terabytes."""

from __future__ import annotations

import contextlib
import resource
import struct

from kernelvet.runner.sandbox import linux

MOST_THREADS = 2048
LARGEST_FILE = 4 * 2**30

_CAPABILITIES_VERSION = 0x20080522


def drop() -> None:
    linux.prctl(linux.NO_NEW_PRIVILEGES, 1)
    for capability in range(64):
        with contextlib.suppress(OSError):  # There are fewer, and an ordinary user has none to drop.
            linux.prctl(linux.DROP_BOUND, capability)
    linux.call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24))


def limit(own_users: bool, own_pids: bool) -> None:
    _lower(resource.RLIMIT_FSIZE, LARGEST_FILE)
    # On older kernels the first would count all of the user's threads, and the second would bind the whole machine.
    if own_users and linux.release() >= (5, 14):
        _lower(resource.RLIMIT_NPROC, MOST_THREADS)
    if own_pids and linux.release() >= (6, 14):
        with contextlib.suppress(OSError):
            linux.write("/proc/sys/kernel/pid_max", str(MOST_THREADS))
    with contextlib.suppress(OSError):  # When memory runs out, the runner goes before the judge.
        linux.write("/proc/self/oom_score_adj", "1000")


def _lower(kind: int, most: int) -> None:
    soft, hard = (most if now == resource.RLIM_INFINITY else min(now, most) for now in resource.getrlimit(kind))
    resource.setrlimit(kind, (soft, hard))
