"""Calling a model on a batch that is repeated, on the device, until a tensor passes 2^31 elements."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelvet.runner.memory import is_plain
from kernelvet.runner.waiting import finish_launches
from kernelvet.runner.ways.ordinary import Message, Way
from kernelvet.tensors import map_tensors, span


class Huge(Way):
    def run(self, build: Callable[[], Any]) -> Message:
        assert self.rows is not None
        total, batched = self.rows[0], iter(self.request["batched"])

        def repeated(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.to(self.device)
            if not next(batched):
                return tensor
            return tensor.expand(total // len(tensor), *tensor.shape).reshape(total, *tensor.shape[1:])

        model = build()
        ((sample, seed, training),) = self.request["calls"]
        inputs = map_tensors(repeated, self.request["inputs"][sample])
        self.begin(model, seed, training)
        self.largest, self.kernels.around = 0, self._launching
        with self.watcher:
            outputs = self.call(model, inputs)
        finish_launches(self.device)
        if self.request["watch"] == "huge, summed":
            outputs = {name: tensor.sum() for name, tensor in outputs.items()}
        return {"calls": [self.snapshot(outputs)], "largest_launched": self.largest}

    @contextlib.contextmanager
    def _launching(self, tensors: list[torch.Tensor]) -> Iterator[None]:
        yield
        self.largest = max([self.largest, *(len(span(tensor)) for tensor in tensors if is_plain(tensor))])
