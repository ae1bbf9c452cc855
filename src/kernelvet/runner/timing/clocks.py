"""Timing single calls: on a GPU with a cold L2 cache and every stream counted, and on a CPU."""

from __future__ import annotations

import ctypes
import time
from typing import Any

import torch

_FLUSHED_BYTES = 2**28  # as `triton.testing.do_bench` does
# Two before the inputs are filled and two after outlast even a slow host's share of a call. A GPU that waited for the
# host would have time to hide work in.
_FLUSHES = 2
_PERSISTING_BYTES = 6  # CU_LIMIT_PERSISTING_L2_CACHE_SIZE
_NOT_SUPPORTED = 801  # CUDA_ERROR_NOT_SUPPORTED. Every driver call gives 0 if it succeeds.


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
    """Nothing waits on the host, so launches are queued while the cache is being flushed.

    A call that itself waits leaves the GPU idle until `occupy`, and is charged for that. So `stop` does little.
    """

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._flushed = torch.empty(_FLUSHED_BYTES // 4, dtype=torch.int32, device="cuda")
        self._events: list[_Event] = []
        self._used = 0
        self._stream = ctypes.c_void_p()
        self._everything = _Event(timed=False)
        self._context = ctypes.c_void_p()
        self._driver.cuCtxGetCurrent(ctypes.byref(self._context))
        self._hold_every_stream = getattr(self._driver, "cuCtxWaitEvent", _before_cuda_12_5)
        self._gather_every_stream = getattr(self._driver, "cuCtxRecordEvent", _before_cuda_12_5)

    def begin(self, calls: int) -> None:
        self._events += [_Event(timed=True) for _ in range(2 * calls - len(self._events))]
        self._used = 0

    def occupy(self) -> None:
        """After a call that waited for it, the GPU would idle while the host readies the next."""
        for _ in range(_FLUSHES):
            self._flushed.zero_()

    def start(self) -> None:
        self._unpin()
        self._stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self.occupy()
        if self._hold_every_stream(self._context, self._mark()):
            torch.cuda.synchronize()

    def stop(self) -> None:
        done = self._everything.handle
        if self._gather_every_stream(self._context, done) or self._driver.cuStreamWaitEvent(self._stream, done, 0):
            torch.cuda.synchronize()
        self._mark()

    def nanoseconds(self) -> int:
        torch.cuda.synchronize()
        marks = [mark.event for mark in self._events[: self._used]]
        return round(1e6 * sum(start.elapsed_time(end) for start, end in zip(marks[::2], marks[1::2])))

    def _mark(self) -> ctypes.c_void_p:
        mark = self._events[self._used]
        self._used += 1
        if self._driver.cuEventRecord(mark.handle, self._stream):
            mark.event.record()  # PyTorch raises the error in words.
        return mark.handle

    def _unpin(self) -> None:
        """Lines in the part of L2 that is set aside would outlast the flush."""
        size = ctypes.c_size_t()
        if not self._driver.cuCtxGetLimit(ctypes.byref(size), _PERSISTING_BYTES) and size.value:
            torch.cuda.synchronize()
            self._driver.cuCtxResetPersistingL2Cache()
            self._driver.cuCtxSetLimit(_PERSISTING_BYTES, ctypes.c_size_t(0))


class _Event:
    def __init__(self, timed: bool) -> None:
        self.event: Any = torch.cuda.Event(enable_timing=timed)
        self.event.record()  # PyTorch creates it only now.
        self.handle = ctypes.c_void_p(self.event.cuda_event)


def _before_cuda_12_5(context: ctypes.c_void_p, event: ctypes.c_void_p) -> int:
    return _NOT_SUPPORTED
