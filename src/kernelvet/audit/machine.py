"""How many workers a machine holds, and on which GPUs."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import psutil

from kernelvet.hardware import CHECK_BYTES, room_for_huge_probes

HOST_BYTES = 3 * 2**30  # for a worker and its runner

_GROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    count = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_GROUP / "cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def memory() -> int:
    available = int(psutil.virtual_memory().available)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int((_GROUP / name).read_text()))
    return available


class Gpus:
    """Starting the driver takes seconds, which pass while the caller does other things."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._visible = environment.get("CUDA_VISIBLE_DEVICES")
        self._free: list[int] | None = None
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("gpus.py"))]
        self._asking = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)

    def free(self) -> dict[str, int]:
        """Bytes, under each GPU's name in CUDA_VISIBLE_DEVICES."""
        if self._free is None:
            self._free = list(map(int, self._asking.communicate()[0].split()))
        names = self._visible.split(",") if self._visible else map(str, range(len(self._free)))
        return {name.strip(): free for name, free in zip(names, self._free)}

    def close(self) -> None:
        with self._asking:
            self._asking.kill()


def share(cores: int, memory: int, gpus: dict[str, int], jobs: int | None, gates: Collection[str]) -> list[str]:
    """The GPU of each worker, or "" where there are none. `jobs` overrides every bound."""
    if "MEM-05" in gates:  # Workers that left it no room would each have their kernels judged again, alone.
        gpus = {name: free - room_for_huge_probes(free) for name, free in gpus.items()}
    spare = cores // 2 if gpus else 0  # A worker waits for its GPU about a third of the time.
    count = jobs or max(1, min(cores + spare, memory // HOST_BYTES))
    if not gpus:
        return [""] * count
    if not jobs:
        count = max(1, min(count, sum(free // CHECK_BYTES for free in gpus.values())))
    placed: list[str] = []
    for _ in range(count):
        taken = Counter(placed)
        roomy = [name for name, free in gpus.items() if free // CHECK_BYTES > taken[name]]
        if roomy:
            placed.append(min(roomy, key=lambda name: (taken[name], -gpus[name])))
        else:
            placed.append(max(gpus, key=lambda name: gpus[name] / (taken[name] + 1)))
    return placed


def keepable(memory: int, workers: int) -> int:
    """The bytes of the oracle's results that one worker may keep."""
    return memory // (4 * workers)
