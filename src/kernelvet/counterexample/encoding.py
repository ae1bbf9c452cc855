"""Values as JSON beside a table of tensors, and back. Nothing that is read is trusted to be well formed."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from kernelvet.tensors import as_bytes, dtype_name, span

T = TypeVar("T")

_DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Unstorable(Exception):
    """The message says what cannot be stored."""


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str = "") -> Any:
        """`path` names the tensors in the value."""
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("kernelvet."):
            value = vars(value)
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if isinstance(value, torch.dtype):
            return {"$dtype": dtype_name(value)}
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            return self._tensor(value.detach().cpu(), path.lstrip("."))
        if type(value) in (list, tuple, torch.Size):
            items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if type(value) is dict:
            pairs = [[self.encode(key), self.encode(item, f"{path}.{key}")] for key, item in value.items()]
            plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
            return dict(pairs) if plain else {"$dict": pairs}
        raise Unstorable(f"a value of type {type(value).__name__} cannot be stored")

    def _tensor(self, tensor: Tensor, name: str) -> dict[str, Any]:
        """A dense tensor is stored as it is, and a view as the memory that it spans. Equal ones are stored once."""
        tensor = tensor.resolve_conj().resolve_neg()
        stored = tensor if tensor.is_contiguous() else span(tensor)
        digest = hashlib.sha256(as_bytes(stored).numpy().data).digest()
        if (identity := (digest, stored.dtype, stored.shape)) not in self._keys:
            key = self._keys[identity] = name if name not in self.tensors else f"{name}#{len(self.tensors)}"
            copy = as_bytes(stored).clone()
            self.tensors[key] = copy if stored.is_complex() else copy.view(stored.dtype).reshape(stored.shape)
        layout = {"shape": list(tensor.shape), "stride": list(tensor.stride())}
        return {"$tensor": self._keys[identity], "dtype": self.encode(tensor.dtype), **layout}


def revive(node: dict[str, Any], tensors: Mapping[str, Tensor]) -> Any:
    """An `object_hook` that undoes `Encoder.encode`."""
    if "$tensor" in node:
        flat = as_bytes(tensors[node["$tensor"]]).clone().view(node["dtype"])
        return flat.as_strided(node["shape"], node["stride"]).detach()
    if "$dtype" in node:
        return _DTYPES[node["$dtype"]]
    for tag, kind in (("$float", float), ("$tuple", tuple), ("$dict", dict)):
        if tag in node:
            return kind(node[tag])
    return node


def typed(value: Any, kind: type[T]) -> T:
    """Build a dataclass from revived JSON. Unknown fields are passed over. Raises ValueError, naming the field."""
    return typing.cast("T", _typed(value, kind, ""))


def _typed(value: Any, kind: Any, path: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or (origin is Literal and type(value) is str and value in parts):
        return value
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(value, parts[0], path)
    if origin is list and type(value) is list:
        return [_typed(item, parts[0], f"{path}[{index}]") for index, item in enumerate(value)]
    if origin is dict and type(value) is dict:
        return {_typed(key, parts[0], path): _typed(item, parts[1], f"{path}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        given = {}
        for field, hint in zip(dataclasses.fields(kind), typing.get_type_hints(kind).values()):
            inner = f"{path}.{field.name}".lstrip(".")
            if field.name in value:
                given[field.name] = _typed(value[field.name], hint, inner)
            elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
                raise ValueError(f"{inner} is missing")
        return kind(**given)
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{path} cannot be {value!r:.40}")
