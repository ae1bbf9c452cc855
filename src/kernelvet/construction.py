"""Setting a model's weights while its constructor runs, on the reference's side and the candidate's alike.

A constructor may transpose, fold or cast a weight after it draws it, so weights loaded afterwards would go stale.
Instead every float tensor that an operation writes during construction is a numbered *slot*. A first construction
lists the slots; a second one overwrites chosen slots the moment they are written.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelvet.tensors import UNINITIALISED, Watcher, op_name

_SAMPLE = 64


@dataclass(frozen=True)
class Slot:
    index: int
    shape: tuple[int, ...]
    mark: str  # equal for equal values, whatever the shape
    constant: bool  # one value throughout, as in a fresh norm layer
    drawn: bool  # written by a random operation
    name: str | None = None  # of the model's tensor, if this write was the last one to it
    role: str = "attribute"  # or "parameter", "frozen", "buffer"


class _Slots(Watcher):
    def __init__(self, overrides: Mapping[int, torch.Tensor], describe: bool) -> None:
        super().__init__()
        self.overrides = overrides
        self.describe = describe
        self.count = 0
        self.written: list[tuple[Slot, torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = op_name(func)
        is_view = func.is_view and name != "lift_fresh"
        if is_view or name in UNINITIALISED or not isinstance(result, torch.Tensor):
            return result
        if not result.is_floating_point() or not result.numel() or result.layout != torch.strided:
            return result
        if self.count in self.overrides:
            result.copy_(self.overrides[self.count].reshape(result.shape))
        if self.describe:
            drawn = torch.Tag.nondeterministic_seeded in func.tags
            self.written.append((_slot(self.count, result, drawn), result))
        self.count += 1
        return result


def _slot(index: int, tensor: torch.Tensor, drawn: bool) -> Slot:
    flat = tensor.reshape(-1)
    sample = torch.cat([flat[:_SAMPLE], flat[:: max(1, flat.numel() // _SAMPLE)], flat[-1:]]).cpu().double()
    mark = hashlib.sha256(repr((flat.numel(), sample.tolist())).encode()).hexdigest()[:16]
    return Slot(index, tuple(tensor.shape), mark, bool((sample == sample[0]).all()) and not drawn, drawn)


def model_tensors(model: Any) -> Iterator[tuple[str, torch.Tensor, str]]:
    """The name, value and role of each parameter, buffer and plain tensor attribute."""
    if not isinstance(model, torch.nn.Module):
        return
    for name, parameter in model.named_parameters():
        yield name, parameter, "parameter" if parameter.requires_grad else "frozen"
    for name, buffer in model.named_buffers():
        yield name, buffer, "buffer"
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}".lstrip("."), value, "attribute"


def construct(build: Callable[[], Any], overrides: Mapping[int, torch.Tensor]) -> Any:
    """Build a model with the given slots overwritten."""
    if not overrides:
        return build()
    with _Slots(overrides, describe=False):
        return build()


def describe(build: Callable[[], Any]) -> tuple[Any, list[Slot]]:
    """Build a model and list its slots."""
    with _Slots({}, describe=True) as mode:
        model = build()
    slots = [slot for slot, _ in mode.written]
    last_write = {tensor.untyped_storage().data_ptr(): (slot, tensor) for slot, tensor in mode.written}
    for name, tensor, role in model_tensors(model):
        if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
            continue
        slot, written = last_write.get(tensor.untyped_storage().data_ptr(), (None, tensor))
        if slot is None or slots[slot.index].name:
            continue
        if written.numel() == tensor.numel() and written.is_contiguous() and tensor.is_contiguous():
            slots[slot.index] = replace(slot, name=name, role=role, shape=tuple(tensor.shape))
    return model, slots


def place(
    model: Any, device: str, cast: tuple[torch.dtype, torch.dtype] | None, training: bool | None, queued: bool = False
) -> Any:
    """Move a model to the device, recast its tensors of one dtype to another, and set its mode.

    With `queued`, the copies to a GPU may still be waiting on the current stream.
    """
    if not isinstance(model, torch.nn.Module):
        return model
    if any(tensor.device.type != device for _, tensor, _ in model_tensors(model)):
        plain = queued and device == "cuda" and type(model).to is torch.nn.Module.to
        model = model.to(device, non_blocking=True) if plain else model.to(device)
    if cast:
        old, new = cast
        model._apply(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor)
    return model if training is None else model.train(training)


def fresh_copy(module: torch.nn.Module) -> torch.nn.Module:
    """Copying stands in for the constructor of a module that was handed over already built."""
    held = (value for part in module.modules() for value in vars(part).values())
    shared = {id(value): value for value in held if type(value).__module__.startswith("triton.")}
    derived = {id(tensor): tensor.detach().clone() for _, tensor, role in model_tensors(module) if role == "attribute"}
    return copy.deepcopy(module, {**shared, **derived})
