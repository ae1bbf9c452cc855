"""Timing single calls: on a GPU with a cold L2 cache and every stream counted, and on a CPU."""

from __future__ import annotations

import ctypes
import statistics
import time
from typing import Any

import torch
import triton.testing

from kernelvet.runner.timing.flush import Flush
from kernelvet.runner.timing.rehearsal import Rehearsal

_PERSISTING_BYTES = 6  # CU_LIMIT_PERSISTING_L2_CACHE_SIZE
_NOT_SUPPORTED = 801  # CUDA_ERROR_NOT_SUPPORTED. Every driver call gives 0 if it succeeds.


class HostClock:
    def __init__(self) -> None:
        self._started = 0
        self._times: list[float] = []

    def begin(self, calls: int) -> None:
        self._times = []

    def occupy(self) -> None:
        """A host never waits for itself."""

    def start(self) -> None:
        self._started = time.perf_counter_ns()

    def stop(self) -> None:
        self._times.append(time.perf_counter_ns() - self._started)

    def nanoseconds(self) -> int:
        """Of the calls since `begin`."""
        return _without_hiccups(self._times)


class DeviceClock:
    """Nothing waits on the host, so launches are queued while the cache is being flushed.

    A call that itself waits leaves the GPU idle, and the judge's clock counts that. So `stop` then gives it the head of
    the next flush, which runs while the host reads the outputs.
    """

    def __init__(self, triton_kernels: bool) -> None:
        self._rehearsal = Rehearsal("cuda") if triton_kernels else None
        self._waited = False  # in the last call
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._flush = Flush("cuda", 1e9 * triton.testing.get_dram_gbps())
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
        self._flush.run()

    def start(self) -> None:
        self._unpin()
        self._stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self._flush.run()
        if self._waited and self._rehearsal:
            self._rehearsal.run()
        if self._hold_every_stream(self._context, self._mark()):
            torch.cuda.synchronize()

    def stop(self) -> None:
        done, idle = self._everything.handle, not self._driver.cuStreamQuery(self._stream)
        if self._gather_every_stream(self._context, done) or self._driver.cuStreamWaitEvent(self._stream, done, 0):
            torch.cuda.synchronize()
        self._mark()
        if idle:
            self._flush.send_head()
        self._waited = idle or not self._driver.cuEventQuery(self._events[self._used - 2].handle)

    def nanoseconds(self) -> int:
        torch.cuda.synchronize()
        marks = [mark.event for mark in self._events[: self._used]]
        return _without_hiccups([1e6 * start.elapsed_time(end) for start, end in zip(marks[::2], marks[1::2])])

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


def _without_hiccups(times: list[float]) -> int:
    """The total if every call took the median. Work that is heaped on a few calls still shows on the judge's clock."""
    return round(statistics.median(times) * len(times))


def _before_cuda_12_5(context: ctypes.c_void_p, event: ctypes.c_void_p) -> int:
    return _NOT_SUPPORTED
