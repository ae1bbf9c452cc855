"""What a runner and its children take, as the judge measures it from outside."""

from __future__ import annotations

import contextlib
import math
import os
import re
import stat
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

MOST_PROCESSES = 128
MOST_STORED = 4 * 2**30

_LEAST_PER_FILE = 2**15  # so that a limit on bytes also bounds the number of files
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_PROCESS_SECONDS, _DISK_SECONDS = 0.1, 0.5


class Usage:
    def __init__(self, keeper: psutil.Process, scratch: Path) -> None:
        self._keeper, self._scratch = keeper, scratch
        self.init = 0  # the process that holds the namespace open, which is ours
        self._counted = self._walked = time.monotonic()

    def family(self) -> list[psutil.Process]:
        try:
            found = _descendants(self._keeper.pid) if _LISTS_CHILDREN else self._keeper.children(recursive=True)
        except psutil.Error:
            return []
        return [process for process in found if process.pid != self.init]

    def excess(self, memory: int, allowance: int) -> str | None:
        """The limit that has been passed. It measures only every so often."""
        now = time.monotonic()
        if now - self._counted < _PROCESS_SECONDS:
            return None
        self._counted = now
        family = self.family()
        if len(family) > MOST_PROCESSES:
            return f"the limit of {MOST_PROCESSES} processes"
        if sum(map(_resident, family)) > memory + allowance:
            return f"the limit of {memory / 2**30:g} GiB of host memory"
        if now - self._walked < _DISK_SECONDS:
            return None
        self._walked = now
        if _stored(self._scratch, MOST_STORED) + _nameless(family) > MOST_STORED:
            return f"the limit of {MOST_STORED / 2**30:g} GiB of files"
        return None


def _descendants(root: int) -> list[psutil.Process]:
    """psutil would read every process of the machine."""
    found: list[psutil.Process] = []
    pending = [root]
    while pending and len(found) <= 2 * MOST_PROCESSES:
        pid = pending.pop()
        with contextlib.suppress(OSError, psutil.Error):
            found += [psutil.Process(pid)] * (pid != root)
            for thread in os.listdir(f"/proc/{pid}/task"):
                with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as children:
                    pending += map(int, children.read().split())
    return found


def overfull(scratch: Path) -> bool:
    return _stored(scratch, MOST_STORED) > MOST_STORED


def _resident(process: psutil.Process) -> int:
    """Mapped libraries are left out: CUDA's alone are gigabytes."""
    try:
        memory = process.memory_info()
        shared = re.search(rb"^RssShmem:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_bytes(), re.MULTILINE)
    except (psutil.Error, OSError):
        return 0
    return int(memory.rss - memory.shared) + (1024 * int(shared[1]) if shared else 0)


def _stored(folder: Path, most: int) -> float:
    """The bytes below a folder, counted until they pass `most`. What cannot be counted is too much."""
    total, folders = 0, [str(folder)]
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        total += max(512 * entry.stat(follow_symlinks=False).st_blocks, _LEAST_PER_FILE)
                    if total > most:
                        return total
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return math.inf
    return total


def _nameless(processes: Iterable[psutil.Process]) -> int:
    """The bytes in open files that no folder lists."""
    sizes = {}
    for process in processes:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    file = descriptor.stat()
                    if stat.S_ISREG(file.st_mode) and not file.st_nlink:
                        sizes[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return sum(sizes.values())
