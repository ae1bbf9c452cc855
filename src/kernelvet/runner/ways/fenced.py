"""Calling a model on a GPU with every tensor against unmapped memory: inputs, weights, and what it allocates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernelvet.construction import model_tensors
from kernelvet.runner import fence, waiting
from kernelvet.runner.arguments import Arguments, Memory
from kernelvet.runner.execution import IN_PYTORCH
from kernelvet.runner.kernels import Kernels
from kernelvet.runner.memory import MemoryWatcher, capturing, is_plain
from kernelvet.runner.signals import DeviceFault
from kernelvet.runner.ways.ordinary import Message, Way
from kernelvet.tensors import map_tensors, span, tensors_in

_MOST_TENSORS = 96  # each takes at least a page of 2 MiB
_MOST_BYTES = 2**31


class _Moving(MemoryWatcher):
    """`attribute` waits around each of PyTorch's operations, so that a fault in one is known to be PyTorch's."""

    def __init__(self, move: Callable[[torch.Tensor], torch.Tensor], attribute: bool) -> None:
        super().__init__()
        self.move = move
        self.wait = torch.cuda.synchronize if attribute or not waiting.STREAMS.one else lambda: None

    def stock(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or capturing():
            return super().stock(func, args, kwargs)
        self.wait()
        try:
            result = super().stock(func, args, kwargs)
            self.wait()
        except RuntimeError as error:
            if "CUDA" in str(error) and not isinstance(error, torch.OutOfMemoryError):
                raise DeviceFault(IN_PYTORCH) from None
            raise
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in((args, kwargs)) if is_plain(tensor)}
        return map_tensors(
            lambda t: self.move(t) if is_plain(t) and t.untyped_storage().data_ptr() not in given else t, result
        )


class Fenced(Way):
    def __init__(self, request: Message, device: str, kernels: Kernels) -> None:
        super().__init__(request, device, kernels)
        self.watcher = _Moving(self._moved, request.get("attribute", False))
        self.held: list[tuple[str, Memory]] = []
        self.in_pytorch = False

    def allocate(self, size: int) -> Memory:
        return fence.fenced(size, at_end=self.request["watch"] == "end fence")

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.untyped_storage().nbytes()
        whole = tensor.is_cuda and 0 < size == span(tensor).nbytes
        taken = sum(memory.storage.nbytes() for _, memory in self.held)
        if not whole or len(self.held) >= _MOST_TENSORS or taken + size > _MOST_BYTES:
            return tensor
        self.held.append((f"a tensor of shape {list(tensor.shape)}", memory := self.allocate(size)))
        moved = memory.holding(tensor)
        waiting.hand_over()
        return moved

    def run(self, build: Callable[[], Any]) -> Message:
        def fenced_model() -> Any:
            model = build()
            recurrent = isinstance(model, torch.nn.Module) and any(
                isinstance(m, torch.nn.RNNBase) for m in model.modules()
            )
            for _, tensor, _ in list(model_tensors(model))[: 0 if recurrent else _MOST_TENSORS // 2]:
                if is_plain(tensor):
                    tensor.data = self._moved(tensor.data)
            return model

        try:
            return super().run(fenced_model)
        except DeviceFault:
            self.in_pytorch = True
            raise
        finally:
            self.held.clear()

    def untouched(self, arguments: Arguments) -> list[torch.Tensor]:
        return super().untouched(arguments) + [flag for _, memory in self.held for flag in memory.untouched()]

    def inspect(self, arguments: Arguments) -> None:
        super().inspect(arguments)
        self.strays += [f"writes {side} of {name}" for name, memory in self.held for side in memory.overruns()]

    def account(self) -> Message:
        return {**super().account(), **({"message": IN_PYTORCH} if self.in_pytorch else {})}
