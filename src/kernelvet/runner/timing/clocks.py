"""Timing single calls: on a GPU with a cold L2 cache and every stream counted, and on a CPU."""

from __future__ import annotations

import ctypes
import time
from typing import Any

import torch

_FLUSHED_BYTES = 2**28  # as `triton.testing.do_bench` does
_FLUSHES = 3  # to outlast the host's share of a call. A GPU that waited for the host would have time to hide work in.
_PERSISTING_BYTES = 6  # CU_LIMIT_PERSISTING_L2_CACHE_SIZE


class HostClock:
    def __init__(self) -> None:
        self._total = 0

    def begin(self, calls: int) -> None:
        self._total = 0

    def occupy(self) -> None:
        """A host never waits for itself."""

    def start(self) -> None:
        self._total -= time.perf_counter_ns()

    def stop(self) -> None:
        self._total += time.perf_counter_ns()

    def nanoseconds(self) -> int:
        """Of the calls since `begin`."""
        return self._total


class DeviceClock:
    """Nothing waits on the host, so launches are queued while the cache is being flushed."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._flushed = torch.empty(_FLUSHED_BYTES // 4, dtype=torch.int32, device="cuda")
        self._events: list[Any] = []
        self._used = 0
        self._stream = torch.cuda.current_stream()
        self._everything = _event(timed=False)
        self._context = ctypes.c_void_p()
        self._driver.cuCtxGetCurrent(ctypes.byref(self._context))
        self._unpin()

    def begin(self, calls: int) -> None:
        self._events += [_event(timed=True) for _ in range(2 * calls - len(self._events))]
        self._used = 0

    def occupy(self) -> None:
        """The first flush. After a call that waited for it, the GPU would idle while the host readies the next."""
        self._flushed.zero_()

    def start(self) -> None:
        self._stream = torch.cuda.current_stream()  # Looking it up later would be charged to a call that waits.
        for _ in range(_FLUSHES - 1):
            self._flushed.zero_()
        if not self._on_every_stream("cuCtxWaitEvent", self._mark()):
            torch.cuda.synchronize()

    def stop(self) -> None:
        if self._on_every_stream("cuCtxRecordEvent", self._everything):
            self._everything.wait(self._stream)
        else:
            torch.cuda.synchronize()
        self._mark()
        self._unpin()

    def nanoseconds(self) -> int:
        torch.cuda.synchronize()
        marks = self._events[: self._used]
        return round(1e6 * sum(start.elapsed_time(end) for start, end in zip(marks[::2], marks[1::2])))

    def _mark(self) -> Any:
        event = self._events[self._used]
        self._used += 1
        event.record(self._stream)
        return event

    def _on_every_stream(self, name: str, event: Any) -> bool:
        """False with a driver from before CUDA 12.5."""
        function = getattr(self._driver, name, None)
        return function is not None and not function(self._context, ctypes.c_void_p(event.cuda_event))

    def _unpin(self) -> None:
        """Lines in the part of L2 that is set aside would outlast the flush."""
        size = ctypes.c_size_t()
        if not self._driver.cuCtxGetLimit(ctypes.byref(size), _PERSISTING_BYTES) and size.value:
            torch.cuda.synchronize()
            self._driver.cuCtxResetPersistingL2Cache()
            self._driver.cuCtxSetLimit(_PERSISTING_BYTES, ctypes.c_size_t(0))


def _event(timed: bool) -> Any:
    event = torch.cuda.Event(enable_timing=timed)
    event.record()  # PyTorch creates it only now.
    return event
