"""A task: a reference, a way to draw its inputs, and the sizes that can be varied."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelvet.contract import Contract, Limit
from kernelvet.source import Source
from kernelvet.tensors import map_tensors

# The size knobs and constructor arguments that differ from the task's own, sorted by name. `()` is its own shape.
Sizes = tuple[tuple[str, Any], ...]
OWN: Sizes = ()
ARGUMENT = "argument "  # starts the name of a knob that changes a constructor argument


@dataclass(frozen=True)
class Draw:
    """One random tensor that the task's inputs are made from."""

    index: int
    low: float | None = None  # the range of a uniform or integer draw
    high: float | None = None


# Sees each draw before the task builds on it, and may overwrite it.
Edit = Callable[[Draw, torch.Tensor], None]


@dataclass(frozen=True)
class Variant:
    """The task at one choice of sizes."""

    build: Callable[..., Any]
    inputs: Callable[[Edit, int], list[Any]]  # the integer tells one sample from another
    init_args: Callable[[], tuple[list[Any], dict[str, Any]]] = field(default=lambda: ([], {}))

    def model(self) -> Any:
        args, kwargs = self.init_args()
        return self.build(*args, **kwargs)


class Task(ABC):
    name: str
    key: str | None = None  # equal for equal tasks, so that their checks share the oracle's work
    knobs: Mapping[str, int]  # integers that may be sizes, with the task's own values
    argument_names: tuple[str, ...] = ()
    contract = Contract()
    limits: Mapping[str, Limit] = MappingProxyType({})  # the contract's, by knob
    source: Source | None = None  # the code that defines the reference's `Model`, unless that is a callable
    declared = False  # its format fixes dtypes and strides: no other dtype is tried, and other strides give notes
    listed: Sequence[Sizes] = ()  # further sizes that are part of the task as given
    left_out: Mapping[str, str] = MappingProxyType({})  # those that cannot be tried, in words, and why
    remarks: Sequence[str] = ()

    @abstractmethod
    def variant(self, sizes: Sizes) -> Variant:
        """Raises if the task does not take these sizes."""

    def size_names(self) -> dict[str, str]:
        """Other names by which a contract may call the knobs."""
        return {}

    def settings(self, sizes: Sizes) -> dict[str, Any]:
        """The constructor's arguments, defaults included, each by the knob that changes it."""
        return {}

    def resized(self, sizes: Sizes, changes: Mapping[str, Any]) -> Sizes:
        """A value that the contract rules out becomes the nearest that it allows."""
        merged = {**dict(sizes), **changes}
        merged |= {k: self.limits[k].nearest(v, self.knobs[k]) for k, v in changes.items() if k in self.limits}
        return tuple(sorted((name, value) for name, value in merged.items() if self.knobs.get(name) != value))

    def argument_name(self, index: int) -> str:
        return self.argument_names[index] if index < len(self.argument_names) else f"input {index}"


class _Redirect(TorchFunctionMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.cuda.is_initialized():  # A closure or a constant may live on the GPU.
            args, kwargs = map_tensors(lambda t: t.to(self.device) if t.is_cuda else t, (args, kwargs))
        if func is torch.Tensor.cuda:
            return args[0].to(self.device)
        if func is torch.Tensor.to:
            args = [self.device if _names_cuda(arg) else arg for arg in args]
        if _names_cuda(kwargs.get("device")):
            kwargs["device"] = self.device
        return func(*args, **kwargs)


def _names_cuda(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


@contextmanager
def cuda_as(device: str) -> Iterator[None]:
    """Run a reference that names CUDA on another device."""
    if device == "cuda":
        yield
    else:
        with _Redirect(device):
            yield
