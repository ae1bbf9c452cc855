"""Calling a model on a busy stream, and reading the result as soon as that stream allows.

Until the stream reaches the call, and again right after it, the inputs hold other values, so work that does not
wait for the stream starts too early. With `held back`, work on any other stream or thread is delayed, so work that the
stream does not wait for ends too late. A program that orders its work is only slower.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelvet.runner.context import side_stream
from kernelvet.runner.kernels import Kernels
from kernelvet.runner.memory import MemoryWatcher, capturing
from kernelvet.runner.waiting import STREAMS, finish_launches, pause
from kernelvet.runner.ways.ordinary import Message, Way
from kernelvet.tensors import same_bits

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.2


class _Delaying(MemoryWatcher):
    def __init__(self, delay: Callable[[], None]) -> None:
        super().__init__(fill=False)
        self.delay = delay

    def stock(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.delay()
        return super().stock(func, args, kwargs)


class Streamed(Way):
    def __init__(self, request: Message, device: str, kernels: Kernels) -> None:
        super().__init__(request, device, kernels)
        self.watcher = _Delaying(self._delay)
        self.stream = side_stream() if device == "cuda" else None
        self.pause = _SHORTEST_PAUSE
        self.delayed: set[Any] = set()  # the threads and streams that have had their pause

    def _delay(self) -> None:
        if self.request["watch"] != "held back":
            return
        if (thread := threading.current_thread()) not in self.delayed:
            self.delayed.add(thread)
            time.sleep(_LONGEST_PAUSE)
        if self.stream and not capturing() and (stream := torch.cuda.current_stream().cuda_stream) not in self.delayed:
            self.delayed.add(stream)
            pause(3 * self.pause)

    @contextlib.contextmanager
    def _launching(self, tensors: list[torch.Tensor]) -> Iterator[None]:
        self._delay()
        yield

    def run(self, build: Callable[[], Any]) -> Message:
        model, calls = build(), self.request["calls"]
        samples = self.staged()
        arguments, kept = self.arguments(calls[0][0]), []
        self.kernels.around = self._launching
        for number, (sample, seed, training) in enumerate(calls, start=1):
            if (
                number == len(calls) and not STREAMS.one
            ):  # A new stream's first allocation can wait long for the driver.
                self.pause = _LONGEST_PAUSE
            self.begin(model, seed, training)
            finish_launches(self.device)
            self.delayed = {threading.current_thread(), self.stream and self.stream.cuda_stream}
            threads = set(threading.enumerate())
            with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
                if self.stream:
                    STREAMS.callers = self.stream.cuda_stream
                    pause(self.pause)
                started = time.monotonic()
                arguments.overwrite(samples[sample])
                with self.watcher:
                    outputs = self.call(model, arguments.values)
                kept.append({name: tensor.detach().clone() for name, tensor in outputs.items()})
                arguments.overwrite(samples[calls[0][0]])
            self.pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, 2 * (time.monotonic() - started)))
            left = set(threading.enumerate()) - threads
            deadline = time.monotonic() + 2 * _LONGEST_PAUSE
            for thread in left:
                thread.join(max(0.0, deadline - time.monotonic()))
        finish_launches(self.device)
        snapshots = [self.snapshot(call) for call in kept]
        late = bool(left) and not same_bits(snapshots[-1], self.snapshot(outputs))
        return {"calls": snapshots, "threads": len(left), "late": late}
