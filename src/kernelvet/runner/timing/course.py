"""A model and its inputs, kept between requests, and called as a user would call them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import triton.testing

from kernelvet.probes import spots
from kernelvet.probes.blends import Blender
from kernelvet.runner import context, waiting
from kernelvet.runner.kernels import Kernels
from kernelvet.runner.settings import pytorch_defaults
from kernelvet.runner.timing.clocks import DeviceClock, HostClock
from kernelvet.runner.ways.ordinary import Message
from kernelvet.tensors import named_outputs


class Course:
    """It changes the runner for good, so the judge ends the runner afterwards."""

    def __init__(self, request: Message, build: Callable[[], Any], device: str, kernels: Kernels) -> None:
        self._settings = ExitStack()
        self._settings.enter_context(pytorch_defaults())
        if request["tf32"]:
            torch.backends.cuda.matmul.allow_tf32 = True
        self._model = torch.compile(build(), dynamic=False) if request["compiled"] else build()
        first, second = request["inputs"]
        self._inputs = Blender(first, second, request["manners"], device)
        self._rows = request["rows"]
        waiting.STREAMS.one = False
        if device == "cuda":
            context.wait_as_usual()
            kernels.launch_as_usual()
        waiting.finish_launches(device)
        with torch.no_grad():
            self._result = self._model(*self._inputs.values)
        self._clock = DeviceClock(triton_kernels=kernels.defined > 0) if device == "cuda" else HostClock()
        if device == "cuda":
            kernels.timer = _tuning_time

    def lap(self, request: Message) -> Message:
        """One call for each sample. An `idle` lap does all but the calls."""

        @functools.cache
        def where(shape: torch.Size, device: torch.device) -> torch.Tensor:
            return spots.spots(shape, request["spots"], self._rows).to(device)

        clock, model, inputs, idle = self._clock, self._model, self._inputs, request["idle"]
        read: dict[str, list[torch.Tensor]] = {}
        clock.begin(len(request["samples"]))
        with torch.no_grad():
            for sample in request["samples"]:
                clock.occupy()
                self._result = self._result if idle else None
                inputs.fill(sample)
                clock.start()
                if not idle:
                    self._result = model(*inputs.values)
                clock.stop()
                for name, output in named_outputs(self._result).items():
                    read.setdefault(name, []).append(spots.read(output.to_dense(), where(output.shape, output.device)))
        seen = {name: torch.stack(values).cpu().as_subclass(torch.Tensor) for name, values in read.items()}
        return {"calls": [seen]}

    def reading(self) -> Message:
        """Of the last lap. Reading the events is slow: within it, a candidate could skip that and gain the time."""
        return {"nanoseconds": self._clock.nanoseconds()}


def _tuning_time(call: Callable[[], None], quantiles: Any) -> Any:
    return triton.testing.do_bench(call, warmup=5, rep=20, quantiles=quantiles)
