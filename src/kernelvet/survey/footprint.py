"""The memory that a task needs at its own size, counted on the meta device."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelvet.construction import model_tensors
from kernelvet.survey.result import Memory
from kernelvet.task.task import Variant, cuda_as
from kernelvet.tensors import RECURRENT, Watcher, map_tensors, tensors_in


class _Ledger(Watcher):
    """Bytes in the storages that are alive."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.held = self.peak = 0

    def add(self, value: Any) -> int:
        """Returns the bytes that were not yet counted."""
        before = self.held
        for storage in (tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.held)
        return self.held - before

    def _free(self, key: int) -> None:
        self.held -= self.live.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.add(result)
        return result


class _OneStep(TorchFunctionMode):
    """An RNN on the meta device takes seconds, and one time step gives its shapes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in RECURRENT or not isinstance(args[3], bool):
            return func(*args, **(kwargs or {}))
        time = int(args[-1])  # batch_first
        output, *states = func(args[0].narrow(time, 0, 1), *args[1:])
        return output.new_empty(*args[0].shape[:2], output.shape[2]), *states


def footprint(variant: Variant, affordable: bool) -> Memory | None:
    """A reference that needs values cannot run on the meta device. It runs for real if that is `affordable`."""
    for device, call in (("meta", True), ("cpu", True) if affordable else ("meta", False)):
        with contextlib.suppress(Exception):
            return _count(variant, device, call)
    return None


def _count(variant: Variant, device: str, call: bool) -> Memory:
    ledger = _Ledger()
    with torch.no_grad(), torch.device(device), cuda_as(device):
        model = variant.model()
        model = model.to(device) if isinstance(model, torch.nn.Module) else model
        inputs = map_tensors(lambda tensor: tensor.to(device), variant.inputs(lambda draw, tensor: None, 0))
        given = ledger.add(inputs)
        if not call:
            return Memory(given, ledger.add(_weights(model)), None)
        weights = ledger.add(_weights(model))
        with _OneStep() if device == "meta" else contextlib.nullcontext(), ledger:
            model(*inputs)
    return Memory(given, weights, ledger.peak)


def _weights(model: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor, _ in model_tensors(model) if not torch.nn.parameter.is_lazy(tensor)]
