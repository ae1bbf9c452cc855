"""This process's warm workers, started on first use and shared by all its threads."""

from __future__ import annotations

import logging
import os
import threading

from kernelvet.audit.item import Settings
from kernelvet.audit.pool import Pool
from kernelvet.errors import UsageError
from kernelvet.service.request import JUDGING
from kernelvet.service.standing import Service

log = logging.getLogger("kernelvet")

_services: dict[tuple[str, str | None, int], Service] = {}
_lock = threading.Lock()


def service(device: str, gpus: str | None, jobs: int) -> Service:
    """`gpus` stands for CUDA_VISIBLE_DEVICES. A service that has failed is replaced."""
    with _lock:
        running = _services.get(key := (device, None if device == "cpu" else gpus, jobs))
        if running is None or running.failure:
            running = _services[key] = _start(*key)
        return running


def _start(device: str, gpus: str | None, jobs: int) -> Service:
    pool = Pool(True, JUDGING, gpus)
    on_gpu = device != "cpu" and pool.has_gpu()
    if not on_gpu and device != "cpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") if gpus is None else gpus
        cause = "no GPU is visible" + f" (CUDA_VISIBLE_DEVICES={visible!r})" * (visible is not None)
        if device == "cuda" or gpus:
            pool.close()
            raise UsageError(f"{cause}; use the device cpu to interpret Triton kernels")
        log.warning("kernelvet: %s, so Triton kernels are interpreted and not timed, and CUDA ones not judged", cause)
    started = Service(pool, Settings(device="cuda" if on_gpu else "cpu", seed=0, gates=()), jobs)
    for remark in started.warm():
        log.warning("kernelvet: %s", remark)
    return started


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _services.clear()


os.register_at_fork(after_in_child=_forget)
