"""Locks that the checks on one GPU share.

They are bytes of the driver's own device file, which every process that uses a GPU can open, however it is confined. A
lock belongs to the open file, so the driver's opening and closing of its own do not drop it, and a process's end does.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import time
import zlib

import torch

_DEVICE_FILE = "/dev/nvidiactl"
_BYTES_A_GPU = 2**12
_POLL_SECONDS = 0.01


class Locks:
    """Without a file that can be locked, none is had and none is waited for."""

    def __init__(self, path: str | None = None, name: str = "") -> None:
        self._first = _BYTES_A_GPU * zlib.crc32(name.encode())
        self._file: int | None = None
        if path:
            with contextlib.suppress(OSError):
                self._file = os.open(path, os.O_RDWR)

    @property
    def usable(self) -> bool:
        return self._file is not None

    def take(self, byte: int, shared: bool = False, seconds: float = 0.0) -> bool:
        """Whether it was had in that time."""
        deadline = time.monotonic() + seconds
        while not self._set(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, byte, 1):
            if not self.usable or time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def drop(self, byte: int, count: int = 1) -> None:
        self._set(fcntl.F_UNLCK, byte, count)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _set(self, kind: int, byte: int, count: int) -> bool:
        if self._file is None:
            return False
        request = struct.pack("hhqqi4x", kind, os.SEEK_SET, self._first + byte, count, 0)
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, request)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:
            self.close()
        return self.usable


def locks_on(device: str) -> Locks:
    return Locks(_DEVICE_FILE, str(torch.cuda.get_device_properties().uuid)) if device == "cuda" else Locks()
