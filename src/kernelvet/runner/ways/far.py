"""Calling a model on small views whose first and last entries lie 2^31 elements apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernelvet.runner.waiting import finish_launches
from kernelvet.runner.ways.ordinary import Message, Way
from kernelvet.tensors import INT32_END, map_tensors, spreadable, tensors_in

_ALIGNMENT = 64  # elements


class Far(Way):
    """The views are columns of one wide matrix. Nothing between them is touched, so on a CPU it takes no memory."""

    def run(self, build: Callable[[], Any]) -> Message:
        model = build()
        ((sample, seed, training),) = self.request["calls"]
        inputs = self._spread(self.request["inputs"][sample])
        self.begin(model, seed, training)
        with self.watcher:
            outputs = self.call(model, inputs)
        finish_launches(self.device)
        return {"calls": [self.snapshot(outputs)]}

    def _spread(self, arguments: list[Any]) -> Any:
        chosen = [tensor for tensor in tensors_in(arguments) if spreadable(tensor)]
        chosen = [tensor for tensor in chosen if tensor.dtype == chosen[0].dtype]
        widths = [_rounded_up(tensor[0].numel(), _ALIGNMENT) for tensor in chosen]
        row, views = sum(widths), {}
        matrix = torch.empty(INT32_END + row * max(map(len, chosen)), dtype=chosen[0].dtype, device=self.device)
        for index, tensor in enumerate(chosen):
            step = _rounded_up(-(-INT32_END // (len(tensor) - 1)), row)
            strides = (step, *torch.empty(tensor.shape[1:], device="meta").stride())
            views[id(tensor)] = matrix.as_strided(tensor.shape, strides, sum(widths[:index])).copy_(tensor).detach()
        return map_tensors(
            lambda tensor: views[id(tensor)] if id(tensor) in views else tensor.to(self.device), arguments
        )


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
