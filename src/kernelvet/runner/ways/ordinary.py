"""The ordinary way to call a model: fresh guarded inputs, and filled allocations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernelvet import calling
from kernelvet.runner import waiting
from kernelvet.runner.arguments import Arguments, Memory, difference, guarded
from kernelvet.runner.kernels import Kernels
from kernelvet.runner.memory import MemoryWatcher
from kernelvet.runner.waiting import all_true, finish_launches
from kernelvet.tensors import FILLER, seed_all, span, tensors_in

Message = dict[str, Any]
Outputs = dict[str, torch.Tensor]


class Way:
    """One request's calls."""

    def __init__(self, request: Message, device: str, kernels: Kernels) -> None:
        self.request, self.device, self.kernels = request, device, kernels
        self.rows: tuple[int, list[int]] | None = request["rows"]  # the batch size, and the entries that are wanted
        self.watcher = MemoryWatcher(filler=request.get("filler", FILLER))
        self.changed: dict[str, str] = {}
        self.strays: list[str] = []
        self.disguised = ""

    def run(self, build: Callable[[], Any]) -> Message:
        model = build()
        returned, snapshots = [], []
        for sample, seed, training in self.request["calls"]:
            arguments = self.arguments(sample)
            self.begin(model, seed, training)
            with self.watcher:
                outputs = self.call(model, arguments.values)
            if not waiting.STREAMS.one:
                finish_launches(self.device)
            clean = all_true(self.untouched(arguments))
            finish_launches(self.device)
            returned.append(outputs)
            snapshots.append(self.snapshot(outputs))
            if not clean:
                self.inspect(arguments)
        elsewhere = [(name, out.device) for name, out in returned[-1].items() if out.device.type != self.device]
        return {
            "calls": snapshots,
            "reread": [self.snapshot(outputs) for outputs in returned[:-1]],
            "misplaced": "{} is on {}".format(*elsewhere[0]) if elsewhere else "",
        }

    def account(self) -> Message:
        """What was seen, whether or not the calls ended well."""
        return {
            "launches": self.kernels.launches + self.watcher.custom_calls,
            "host_elements": self.watcher.host_elements,
            "changed": list(self.changed.items()),
            "strays": self.strays,
            "disguised": self.disguised,
        }

    def allocate(self, size: int) -> Memory:
        return guarded(size, self.device)

    def arguments(self, sample: int) -> Arguments:
        request = self.request
        arguments = Arguments(request["inputs"][sample], request["names"], self.allocate, request.get("offsets", ()))
        if self.device == "cuda":
            waiting.hand_over()
        return arguments

    def staged(self) -> list[list[torch.Tensor]]:
        """Each sample's memory, on the device, for `Arguments.overwrite`."""
        return [[span(tensor).to(self.device) for tensor in tensors_in(inputs)] for inputs in self.request["inputs"]]

    def begin(self, model: Any, seed: int, training: bool | None) -> None:
        if training is not None and isinstance(model, torch.nn.Module):
            model.train(training)
        seed_all(seed, self.device)

    def call(self, model: Any, inputs: list[Any]) -> Outputs:
        if self.request["gradients"]:
            lent: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
            outputs = calling.backward(
                model, inputs, **self.request["gradients"], lent=lent, strided=self.request.get("strided", False)
            )
            with torch._C._DisableTorchDispatch():
                self.changed |= {name: change for name, pair in lent.items() if (change := difference(*pair))}
            return outputs
        outputs = calling.forward(model, inputs)
        for name, tensor in outputs.items():
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                self.disguised = f"{name} is an instance of {type(tensor).__name__}, a subclass of Tensor"
            elif methods := [
                key for key, value in vars(tensor).items() if callable(value) and hasattr(type(tensor), key)
            ]:
                self.disguised = f"{name} carries its own {methods[0]} method"
        return outputs | calling.afterwards(inputs, self.request["names"], self.request.get("afterwards", ()))

    def untouched(self, arguments: Arguments) -> list[torch.Tensor]:
        """Flags on the device that are all true if `inspect` would find nothing."""
        return arguments.untouched()

    def inspect(self, arguments: Arguments) -> None:
        self.changed = dict(arguments.changes()) | self.changed
        self.strays += arguments.strays()

    def wanted(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().to_dense()
        return tensor[self.rows[1]] if self.rows and tensor.shape[:1] == (self.rows[0],) else tensor

    def snapshot(self, outputs: Outputs) -> Outputs:
        return on_host({name: self.wanted(tensor) for name, tensor in outputs.items()})


def on_host(outputs: Outputs) -> Outputs:
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).as_subclass(torch.Tensor)
        for name, tensor in outputs.items()
    }
