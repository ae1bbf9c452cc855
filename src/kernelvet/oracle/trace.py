"""Recording one run of the reference as a list of operations on storages.

Recording in the working dtype keeps what a float64 copy of the model would lose: the dtype of each step, constants
such as `finfo(x.dtype).eps`, the branches taken, and the random numbers drawn.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from kernelvet.tensors import RECURRENT, UNINITIALISED, Watcher, call_like_a_gpu, flag, map_tensors, op_name, tensors_in

_SHAPE_ONLY = frozenset({"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"})
_LONGEST_LITERAL = 16


class TooCostly(Exception):
    """The run makes more elements than the recorder was told to follow."""


@dataclass(frozen=True, slots=True)
class View:
    """A tensor, as a window on a numbered storage. Views and in-place writes then need no bookkeeping."""

    storage: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Node:
    func: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[View]
    touched: frozenset[int]  # the storages that it reads or writes


@dataclass
class Storage:
    dtype: torch.dtype
    device: torch.device
    size: int
    values: torch.Tensor | None = None  # set for inputs, weights and random draws


@dataclass
class Trace:
    nodes: list[Node] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    outputs: dict[str, View] = field(default_factory=dict)
    native: dict[str, torch.Tensor] = field(default_factory=dict)  # the outputs in the working dtype
    opaque: set[str] = field(default_factory=set)  # steps that happened out of the recorder's sight
    drew: bool = False  # random numbers from a device's own generator

    def uses(self, names: frozenset[str]) -> bool:
        return any(op_name(node.func).removesuffix("_") in names for node in self.nodes)


class _Recorder(Watcher):
    def __init__(self, budget: float) -> None:
        super().__init__()
        self.trace, self.budget = Trace(), budget
        self.numbers: dict[StorageWeakRef, int] = {}  # a weak reference keeps the address from being reused
        self.unwritten: set[int] = set()

    def view(self, tensor: torch.Tensor, known: bool) -> View:
        """`known` says that the tensor is an operation's result; any other new storage is captured as it stands."""
        storage = tensor.untyped_storage()
        key = StorageWeakRef(storage)
        size = storage.nbytes() // tensor.element_size()
        if key not in self.numbers:
            self.numbers[key] = len(self.trace.storages)
            self.budget -= size
            if self.budget < 0:
                raise TooCostly
            values = None if known else _whole(tensor)
            self.trace.storages.append(Storage(tensor.dtype, tensor.device, size, values))
        number = self.numbers[key]
        if self.trace.storages[number].dtype == tensor.dtype:
            self.trace.storages[number].size = size
        return View(number, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def read(self, tensor: torch.Tensor) -> View:
        view = self.view(tensor, known=False)
        if view.storage in self.unwritten and tensor.numel():
            self.unwritten.remove(view.storage)
            self.trace.storages[view.storage].values = _whole(tensor)
            self.trace.opaque.add("a kernel outside PyTorch")
        return view

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op_name(func)
        if name == "lift_fresh" and args[0].is_floating_point() and args[0].numel() > _LONGEST_LITERAL:
            self.trace.opaque.add("values computed outside PyTorch")
        if name == "_local_scalar_dense" and args[0].is_floating_point() and self._computed(args[0]):
            self.trace.opaque.add("a value read with .item()")
        if func.is_view or torch.Tag.inplace_view in func.tags or name in ("_local_scalar_dense", "_unsafe_view"):
            return func(*args, **kwargs)
        if any(tensor.layout != torch.strided for tensor in tensors_in((args, kwargs))):
            self.trace.opaque.add("sparse tensors")
            return func(*args, **kwargs)
        if name in UNINITIALISED:
            result = func(*args, **kwargs)
            self.unwritten.add(self.view(result, known=True).storage)
            return result
        for target in written_arguments(func, args, kwargs):
            self.unwritten.discard(self.view(target, known=False).storage)
        look = (lambda tensor: self.view(tensor, known=False)) if name in _SHAPE_ONLY else self.read
        seen_args, seen_kwargs = map_tensors(look, (args, kwargs))
        result = call_like_a_gpu(func, args, kwargs)
        if any(tensor.layout != torch.strided for tensor in tensors_in(result)):
            self.trace.opaque.add("sparse tensors")
            return result
        results = [self.view(tensor, known=True) for tensor in tensors_in(result)]
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.trace.drew |= kwargs.get("generator") is None
            self._record_draw(name, seen_args, tensors_in(result), results)
        elif results or func._schema.is_mutable:
            self._add(func, seen_args, seen_kwargs, results)
        return result

    def _computed(self, tensor: torch.Tensor) -> bool:
        return self.trace.storages[self.view(tensor, known=False).storage].values is None

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], results: list[View]) -> None:
        touched = frozenset(view.storage for view in [*views_in((args, kwargs)), *results])
        self.trace.nodes.append(Node(func, args, kwargs, results, touched))

    def _record_draw(self, name: str, args: Any, tensors: list[torch.Tensor], results: list[View]) -> None:
        """Every replay sees the numbers that this run drew."""
        aten = torch.ops.aten
        if name == "native_dropout":
            mask = self.view(tensors[1].clone(), known=False)
            scale = 1.0 if args[2] is False else 1 / (1 - args[1]) if args[1] < 1 else 0.0
            self._add(aten.copy_.default, (results[1], mask), {}, results[1:])
            self._add(aten.native_dropout_backward.default, (args[0], mask, scale), {}, results[:1])
            return
        if views_in(args) and not name.endswith(("_", "_like")):
            self.trace.opaque.add(f"aten.{name}")
        for tensor, result in zip(tensors, results):
            self._add(aten.copy_.default, (result, self.view(tensor.clone(), known=False)), {}, [result])


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach()
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return plain.as_strided((size,), (1,), 0).clone()


def views_in(value: Any) -> list[View]:
    if isinstance(value, View):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [view for item in value for view in views_in(item)] if isinstance(value, list | tuple) else []


def written_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not func._schema.is_mutable:
        return []
    arguments = func._schema.arguments
    given = {**{argument.name: value for argument, value in zip(arguments, args)}, **kwargs}
    return tensors_in([given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write])


class _UnfusedRecurrence(TorchFunctionMode):
    """Libraries run a whole RNN as one operation. Without them it is a loop that the noise model can follow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in RECURRENT:
            return func(*args, **(kwargs or {}))
        with flag(torch.backends.cudnn, "enabled", False), flag(torch.backends.mkldnn, "enabled", False):
            return func(*args, **(kwargs or {}))


def record(run: Callable[[], dict[str, torch.Tensor]], budget: float = math.inf) -> Trace:
    recorder = _Recorder(budget)
    with sdpa_kernel(SDPBackend.MATH), _UnfusedRecurrence(), recorder:
        outputs = run()
    trace = recorder.trace
    trace.native = {name: tensor.detach().to_dense() for name, tensor in outputs.items()}
    trace.outputs = {name: recorder.read(tensor) for name, tensor in trace.native.items()}
    return trace
