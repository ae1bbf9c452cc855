"""Seeing the writes that PyTorch did not make, by keeping a copy of each storage as PyTorch left it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kernelvet.runner import waiting
from kernelvet.runner.memory import WorkMeter, capturing, is_plain
from kernelvet.tensors import UNINITIALISED, as_bytes, op_name, tensors_in

Key = tuple[int, int]  # the step of the call at which a write was seen, and the tensor's place in that step


@dataclass(frozen=True)
class Write:
    key: Key
    values: torch.Tensor  # the whole storage, which may be altered
    changed: torch.Tensor  # true where it was written


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes() // tensor.element_size(),), (1,))


class Provenance(WorkMeter):
    def __init__(
        self, device: str, on_write: Callable[[Write], None], on_result: Callable[[torch.Tensor], None]
    ) -> None:
        """`on_result` sees the storages that PyTorch fills, and the inputs. Both callbacks may alter the values."""
        super().__init__()
        self.device, self.on_write, self.on_result = device, on_write, on_result
        self.step = 0
        # By address: the storage, which is kept alive so that the address is not reused, and its copy.
        self.known: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _storages(self, value: Any) -> list[torch.Tensor]:
        tensors = [t for t in tensors_in(value) if is_plain(t) and t.device.type == self.device and t.numel()]
        return [] if capturing() else list({flat.data_ptr(): flat for flat in map(_flat, tensors)}.values())

    def _remember(self, flat: torch.Tensor) -> None:
        self.known[flat.data_ptr()] = flat, flat.clone()
        self._finish()

    def _finish(self) -> None:
        if self.device == "cuda" and not (capturing() or waiting.STREAMS.one):
            torch.cuda.synchronize()

    def adopt(self, value: Any, filled: bool = True) -> None:
        for flat in self._storages(value):
            if filled:
                self.on_result(flat)
            self._remember(flat)

    def look(self, value: Any, made: bool = False) -> None:
        """`made` says that a launch has just ended, so a storage that has not been seen is its work.

        A GPU has ways to launch that are out of sight. On a CPU any other write is numpy's or another thread's.
        """
        self.step += 1
        self._finish()
        for place, flat in enumerate(self._storages(value)):
            _, copy = self.known.get(flat.data_ptr(), (None, None))
            if copy is not None and copy.nbytes == flat.nbytes:
                if torch.equal(as_bytes(copy), as_bytes(flat)):
                    continue
                if made or self.device == "cuda":
                    changed = (as_bytes(copy) != as_bytes(flat)).reshape(len(flat), -1).any(1)
                    self.on_write(Write((self.step, place), flat, changed))
            elif made:
                self.on_write(Write((self.step, place), flat, torch.ones_like(flat, dtype=torch.bool)))
            self._remember(flat)

    @contextlib.contextmanager
    def launching(self, tensors: list[torch.Tensor]) -> Iterator[None]:
        """The launch adds its results to `tensors`."""
        with torch._C._DisableTorchDispatch():
            self.look(tensors)
        yield
        with torch._C._DisableTorchDispatch():
            self.look(tensors, made=True)

    def custom(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A custom operator may be PyTorch inside, so it is entered with this mode on."""
        tensors = tensors_in((args, kwargs))
        with self.launching(tensors):
            result = self.entered(func, args, kwargs)
            tensors += tensors_in(result)
        return result

    def stock(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op_name(func)
        if func.is_view and name != "lift_fresh":
            return func(*args, **kwargs)
        self.look((args, kwargs))
        result = super().stock(func, args, kwargs)
        self.adopt(result, filled=name not in UNINITIALISED)
        self.adopt((args, kwargs), filled=False)  # Some operations write an argument that they do not return.
        return result
