"""The arguments of one call: where they lie, and what the call did to them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kernelvet.runner.execution import BETWEEN_ELEMENTS
from kernelvet.tensors import FILLER, as_bytes, map_tensors, named_inputs, span

_GUARD_BYTES = 2**16


@dataclass(frozen=True)
class Memory:
    """Bytes for one tensor, between bands that nothing may write."""

    storage: torch.UntypedStorage
    before: torch.Tensor | None = None
    after: torch.Tensor | None = None

    def untouched(self) -> list[torch.Tensor]:
        return [band.min() == FILLER for band in (self.before, self.after) if band is not None and len(band)]

    def overruns(self) -> Iterator[str]:
        for band, side in ((self.before, "before the start"), (self.after, "past the end")):
            if band is not None and bool((band != FILLER).any()):
                yield side

    def holding(self, tensor: torch.Tensor, offset: int = 0) -> torch.Tensor:
        flat = span(tensor.detach())
        inner = torch.empty(0, dtype=tensor.dtype, device=self.storage.device)
        inner.set_(self.storage, offset, flat.shape, (1,)).copy_(flat, non_blocking=True)
        return inner.set_(self.storage, offset, tensor.shape, tensor.stride())


def guarded(size: int, device: str) -> Memory:
    """The CPU interpreter and compute-sanitizer check bounds exactly, so they get no bands."""
    if device == "cpu" or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
        return Memory(torch.full((size,), FILLER, dtype=torch.uint8, device=device).untyped_storage())
    block = torch.full((size + 2 * _GUARD_BYTES,), FILLER, dtype=torch.uint8, device=device)
    end = _GUARD_BYTES + size
    return Memory(block.untyped_storage()[_GUARD_BYTES:end], block[:_GUARD_BYTES], block[end:])


@dataclass
class _Placed:
    name: str
    memory: Memory
    tensor: torch.Tensor  # the candidate's
    window: torch.Tensor  # the same bytes, whatever the candidate does to its tensor's shape
    original: torch.Tensor
    copy: torch.Tensor  # of the window, as it was given


class Arguments:
    def __init__(
        self, values: list[Any], names: Sequence[str], allocate: Callable[[int], Memory], offsets: Sequence[int] = ()
    ) -> None:
        """`offsets` gives the elements by which each tensor lies off its allocation's start."""
        labels = {id(tensor): name for name, tensor in named_inputs(values, names).items()}
        self._placed: list[_Placed] = []

        def place(original: torch.Tensor) -> torch.Tensor:
            offset = offsets[len(self._placed)] if offsets else 0
            memory = allocate(span(original).nbytes + offset * original.element_size())
            tensor = memory.holding(original, offset)
            window = span(tensor)
            copy = window.clone() if window.is_cuda else span(original)
            self._placed.append(_Placed(labels.get(id(original), "an input"), memory, tensor, window, original, copy))
            return tensor

        self.values: list[Any] = map_tensors(place, values)

    def overwrite(self, spans: Sequence[torch.Tensor]) -> None:
        """Other values at the same addresses."""
        for placed, values in zip(self._placed, spans):
            placed.window.copy_(values)

    def untouched(self) -> list[torch.Tensor]:
        """Flags that cost no wait for the device until they are read."""
        flags = []
        for placed in self._placed:
            now, then = placed.tensor, placed.original
            same = (_words(placed.window) == _words(placed.copy)).all()
            flags += [same & ((now.shape, now.dtype) == (then.shape, then.dtype)), *placed.memory.untouched()]
        return flags

    def changes(self) -> list[tuple[str, str]]:
        found = []
        for placed in self._placed:
            now, then = placed.tensor, placed.original
            if (now.shape, now.dtype) != (then.shape, then.dtype):
                found.append((placed.name, f"{then.dtype}{list(then.shape)} became {now.dtype}{list(now.shape)}"))
            elif not torch.equal(as_bytes(placed.window), as_bytes(placed.copy)):
                window = placed.window.to("cpu", copy=True)
                after = window.as_strided(then.shape, then.stride())
                if change := difference(then, after):
                    found.append((placed.name, change))
                if 0 not in then.stride() and not torch.equal(as_bytes(span(after.copy_(then))), as_bytes(span(then))):
                    found[-1 if change else len(found) :] = [(placed.name, BETWEEN_ELEMENTS)]
        return found

    def strays(self) -> list[str]:
        return [f"writes {side} of {placed.name}" for placed in self._placed for side in placed.memory.overruns()]


def _words(tensor: torch.Tensor) -> torch.Tensor:
    data = as_bytes(tensor)
    return data.view(torch.int32) if tensor.element_size() % 4 == 0 and len(data) else data


def difference(before: torch.Tensor, after: torch.Tensor) -> str | None:
    before, after = before.detach().cpu(), after.detach().cpu()
    if before.shape != after.shape:
        return f"its shape became {list(after.shape)}"
    changed = (as_bytes(before) != as_bytes(after)).reshape(before.numel(), before.element_size()).any(1)
    if not changed.any():
        return None
    index = tuple(int(i) for i in np.unravel_index(int(changed.byte().argmax()), tuple(before.shape)))
    example = f"at {list(index)}, {before[index].item():.8g} became {after[index].item():.8g}"
    return f"{int(changed.sum()):,} of {before.numel():,} elements; {example}"
