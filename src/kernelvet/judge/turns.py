"""Taking turns on a GPU. Checks share it, and one that is timing has it alone.

The locks are two bytes of the driver's own device file, which every process that uses a GPU can open, however it is
confined. Whoever wants the GPU alone first holds the gate, so that the others cannot keep it waiting for ever.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import time
import zlib
from collections.abc import Iterator

import torch

_DEVICE_FILE = "/dev/nvidiactl"
_PATIENCE = 600.0  # seconds: as long as a neighbour may compile
_POLL_SECONDS = 0.01


class Turns:
    """Without a file that can be locked, nobody waits."""

    def __init__(self, path: str | None = None, name: str = "", patience: float = _PATIENCE) -> None:
        self._gate = 2 * zlib.crc32(name.encode())
        self._floor, self._patience = self._gate + 1, patience
        self._file: int | None = None
        if path:
            with contextlib.suppress(OSError):
                self._file = os.open(path, os.O_RDWR)
        self.give_way()

    def give_way(self) -> float:
        """Call while the GPU is idle. It waits if another check wants the GPU alone, and returns the seconds."""
        started = time.monotonic()
        self._lock(self._floor, fcntl.F_UNLCK)
        if not (self._lock(self._gate, fcntl.F_RDLCK, 2) and self._lock(self._floor, fcntl.F_RDLCK)):
            self.close()
        self._lock(self._gate, fcntl.F_UNLCK)
        return time.monotonic() - started

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Yields whether the others did give way."""
        self._lock(self._floor, fcntl.F_UNLCK)
        try:
            yield self._lock(self._gate, fcntl.F_WRLCK, 2) and self._lock(self._floor, fcntl.F_WRLCK)
        finally:
            self._lock(self._gate, fcntl.F_UNLCK)
            self.give_way()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def _lock(self, byte: int, kind: int, patiences: int = 1) -> bool:
        """The lock belongs to this open file, so the driver's opening and closing of its own do not drop it."""
        started = time.monotonic()
        while self._file is not None:
            try:
                fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0))
                return True
            except (BlockingIOError, PermissionError):
                if time.monotonic() - started > patiences * self._patience:
                    break
                time.sleep(_POLL_SECONDS)
            except OSError:
                self.close()
        return False


def turns_on(device: str) -> Turns:
    return Turns(_DEVICE_FILE, str(torch.cuda.get_device_properties().uuid)) if device == "cuda" else Turns()
