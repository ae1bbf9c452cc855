"""Running a trace again in float64, with or without noise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kernelvet.oracle.noise import Arithmetic
from kernelvet.oracle.rules import EXACT, RULES
from kernelvet.oracle.trace import Node, Trace, View, written_arguments
from kernelvet.tensors import Watcher, map_tensors, op_name, tensors_in

_SHORTEST_ROW = 16


class Unreplayable(Exception):
    """The trace has a step that has no meaning in float64."""


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def row_rms(values: Tensor) -> Tensor:
    """The root mean square of each row's finite values, shaped to broadcast. Short rows are pooled."""
    first = values.dim()
    while first and math.prod(values.shape[first:]) < _SHORTEST_ROW:
        first -= 1
    finite = values.abs().nan_to_num_(0.0, 0.0)
    if first == values.dim() or not values.numel():
        return finite
    return finite.square_().mean(list(range(first, values.dim())), keepdim=True).sqrt_()


class Replay:
    def __init__(self, trace: Trace, arithmetic: Arithmetic, unfollowed: set[str]) -> None:
        self.trace = trace
        self.arithmetic = arithmetic
        self.unfollowed = unfollowed  # gains the name of each operation that has no rule
        self.live: dict[int, Tensor] = {}

    def run(self) -> dict[str, Tensor]:
        kept = {view.storage for view in self.trace.outputs.values()}
        last_use = {storage: index for index, node in enumerate(self.trace.nodes) for storage in node.touched}
        with torch.no_grad(), _default_float64():
            for index, node in enumerate(self.trace.nodes):
                self._step(node)
                for storage in node.touched - kept:
                    if last_use[storage] == index:
                        self.live.pop(storage, None)
            return {name: self._output(view) for name, view in self.trace.outputs.items()}

    def _output(self, view: View) -> Tensor:
        tensor = self._tensor(view)
        if wide(view.dtype) not in (torch.float64, torch.complex128):
            return tensor
        self.arithmetic.begin(view.dtype)
        return self.arithmetic.round(tensor)

    def _storage(self, number: int) -> Tensor:
        if number not in self.live:
            storage = self.trace.storages[number]
            if storage.values is None:
                flat = torch.zeros(storage.size, dtype=wide(storage.dtype), device=storage.device)
            else:
                flat = storage.values.to(wide(storage.dtype), copy=True)
                if storage.dtype.is_floating_point:
                    self.arithmetic.begin(storage.dtype)
                    flat = self.arithmetic.load(flat)
            self.live[number] = flat
        return self.live[number]

    def _tensor(self, view: View) -> Tensor:
        flat = self._storage(view.storage)
        stored = self.trace.storages[view.storage].dtype
        if stored.is_complex and view.dtype == stored.to_real():
            flat = torch.view_as_real(flat).flatten()
        elif view.dtype.is_complex and stored == view.dtype.to_real():
            flat = torch.view_as_complex(flat.view(-1, 2))
        elif stored != view.dtype:
            raise Unreplayable("a tensor's bits read as another dtype")
        return flat.as_strided(view.shape, view.stride, view.offset)

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, View):
            return self._tensor(value)
        if isinstance(value, torch.dtype):
            return wide(value)
        if isinstance(value, list | tuple):
            return [self._resolve(item) for item in value]
        return value

    def _step(self, node: Node) -> None:
        args = self._resolve(node.args)
        kwargs = {key: self._resolve(value) for key, value in node.kwargs.items()}
        if op_name(node.func) in ("_softmax", "_log_softmax"):
            args[2] = False  # half_to_float
        inexact = [view.dtype for view in node.results if view.dtype.is_floating_point or view.dtype.is_complex]
        if inexact and not _copies_exactly(node):
            self.arithmetic.begin(inexact[0])
            result = self.apply(node.func, args, kwargs)
        else:
            result = node.func(*args, **kwargs)
        for view, value in zip(node.results, tensors_in(result)):
            self._store(view, value, node)

    def _store(self, view: View, value: Tensor, node: Node) -> None:
        count = math.prod(view.shape)
        if not count:
            return
        if value.numel() != count:
            raise Unreplayable("a shape that depends on values")
        value = value.reshape(view.shape)
        storage = self.trace.storages[view.storage]
        fills_storage = storage.size == count and value.untyped_storage().nbytes() == count * value.element_size()
        shared = any(value.data_ptr() == self.live[number].data_ptr() for number in node.touched if number in self.live)
        fresh = not (node.func._schema.is_mutable or shared)
        if fresh and fills_storage and value.stride() == view.stride and value.dtype == wide(view.dtype):
            self.live[view.storage] = value.as_strided((count,), (1,), 0)
        elif (target := self._tensor(view)).data_ptr() != value.data_ptr():
            target.copy_(value)

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operation's result with its noise. An in-place operation's result is returned, not written."""
        name = op_name(func).removesuffix("_")
        arithmetic = self.arithmetic
        changed = (arithmetic.model.zeros_win and name in _MULTIPLYING) or name in ("gelu", "cudnn_batch_norm")
        if name in EXACT or not (arithmetic.noisy or changed) or not all(t.numel() for t in tensors_in(args)[:1]):
            return func(*args, **kwargs)
        schema = func._schema.arguments
        named = {a.name: a.default_value for a in schema if a.has_default_value()}
        named.update(zip((a.name for a in schema), args), **kwargs)

        def call(**overrides: Any) -> Any:
            given = {**named, **overrides}
            positional = [given[a.name] for a in schema if not a.kwarg_only]
            keywords = {key: given[key] for key in {*kwargs, *overrides} - {a.name for a in schema if not a.kwarg_only}}
            written = {id(tensor) for tensor in written_arguments(func, positional, keywords)}
            positional, keywords = map_tensors(lambda t: t.clone() if id(t) in written else t, (positional, keywords))
            return func(*positional, **keywords)

        if func.namespace == "aten" and name in RULES:
            return RULES[name](arithmetic, call, named)
        if decomposition := _decomposition(func):
            with _Following(self):
                return decomposition(*args, **kwargs)
        self.unfollowed.add(f"{func.namespace}.{name}")
        return self._measured(call, named)

    def _measured(self, call: Any, named: dict[str, Any]) -> Any:
        """With no rule: the error that PyTorch itself makes in fp32, plus that of a sum over all the input."""
        arithmetic = self.arithmetic
        result = call()

        def scales() -> list[Tensor]:
            narrow = {torch.float64: torch.float32, torch.complex128: torch.complex64}
            single = tensors_in(call(**map_tensors(lambda t: t.to(narrow.get(t.dtype, t.dtype)), named)))
            terms = max((tensor.numel() for tensor in tensors_in(named)), default=1)
            growth = arithmetic.u_sum * math.sqrt(terms)
            return [
                row_rms(y - low) + growth * (y.abs() + row_rms(y)) if y.dtype in narrow else y
                for y, low in zip(tensors_in(result), single)
            ]

        levels = iter(arithmetic.cached(scales))

        def noisy(y: Tensor) -> Tensor:
            level = next(levels)
            return arithmetic.round(arithmetic.perturb(y, level)) if y.is_floating_point() or y.is_complex() else y

        return map_tensors(noisy, result)


_MULTIPLYING = frozenset({"mul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "convolution"})


def _copies_exactly(node: Node) -> bool:
    """A copy is exact unless it narrows the dtype."""
    name = op_name(node.func)
    if name not in ("_to_copy", "copy_"):
        return False
    source, target = node.args[name == "copy_"], node.results[0].dtype
    return isinstance(source, View) and torch.promote_types(source.dtype, target) == target


def _decomposition(func: Any) -> Any:
    """PyTorch's own decomposition into simpler ATen operations, which serves for most backward operations."""
    from torch._decomp import decomposition_table

    found = None if func._schema.is_mutable else decomposition_table.get(func)
    return found if getattr(found, "__module__", None) == "torch._decomp.decompositions" else None


class _Following(Watcher):
    """Applies the rules to the steps of a decomposition."""

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self.replay = replay

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func._schema.is_mutable or op_name(func) in ("_unsafe_view", "_local_scalar_dense"):
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if not any(tensor.dtype == torch.float64 for tensor in tensors_in(result)) or not tensors_in(args):
            return result
        return self.replay.apply(func, args, kwargs)


@contextmanager
def _default_float64() -> Iterator[None]:
    """Integer division and factories without a dtype must give float64 too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
