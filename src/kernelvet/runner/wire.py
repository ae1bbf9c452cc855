"""Messages between the judge and a runner: a JSON header, then raw tensor bytes.

Only the judge may send other objects, as pickles. What a runner sends is untrusted and never unpickled.
"""

from __future__ import annotations

import base64
import json
import math
import pickle
import struct
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from kernelvet.tensors import as_bytes, dtype_name, span

_LENGTH = struct.Struct("<Q")
_LONGEST_UNTRUSTED_HEADER = 2**24
_MOST_TENSORS, _MOST_AXES, _DEEPEST = 2**16, 64, 32
_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"),
        *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool"),
    )
}

Write = Callable[[memoryview], None]
ReadInto = Callable[[memoryview], None]


class Garbled(Exception):
    """The other side sent something that is not a message."""


def send(write: Write, message: Any, *, pickles: bool = False) -> None:
    tensors: list[torch.Tensor] = []

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and dtype_name(value.dtype) in _DTYPES:
            if pickles and not value.permute(_axis_order(value)).is_contiguous():  # Sliced or expanded.
                return {"view": [encode(span(value)), list(value.shape), list(value.stride())]}
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [encode(item) for item in value]
        if type(value) is tuple:
            return {"tuple": [encode(item) for item in value]}
        if type(value) is dict and all(type(key) in (str, int) for key in value):
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
        if not pickles:
            raise TypeError(f"a {getattr(value, 'dtype', type(value).__name__)} cannot be sent")
        return {"pickle": base64.b64encode(cloudpickle.dumps(value)).decode()}

    body = encode(message)
    layouts = [[dtype_name(tensor.dtype), list(tensor.shape), _axis_order(tensor)] for tensor in tensors]
    header = json.dumps([layouts, body]).encode()
    payloads = [as_bytes(tensor.permute(_axis_order(tensor))).cpu() for tensor in tensors]
    write(memoryview(_LENGTH.pack(len(header)) + header))
    for payload in payloads:
        write(payload.numpy().data)


def _axis_order(tensor: torch.Tensor) -> list[int]:
    """Outermost axis first, so that a transposed or channels-last tensor arrives as it was."""
    axes = list(range(tensor.dim()))
    return axes if tensor.is_contiguous() else sorted(axes, key=lambda axis: -tensor.stride()[axis])


def receive(read_into: ReadInto, *, limit: float = math.inf, pickles: bool = False) -> Any:
    """`limit` bounds the tensor bytes."""
    prefix = bytearray(_LENGTH.size)
    read_into(memoryview(prefix))
    (length,) = _LENGTH.unpack(prefix)
    if length > _LONGEST_UNTRUSTED_HEADER and not pickles:
        raise Garbled("its header is too long")
    header = bytearray(length)
    read_into(memoryview(header))
    try:
        layouts, body = json.loads(header, parse_int=int if pickles else _integer)
        if len(layouts) > _MOST_TENSORS:
            raise Garbled("it holds too many tensors")
        sizes = [_size(*layout) for layout in layouts]
        if sum(sizes) > limit:
            raise Garbled(f"it holds {sum(sizes):,} bytes of tensors, where at most {limit:,} were expected")
        buffers = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
        tensors = {index: _shaped(buffer, *layouts[index]) for index, buffer in enumerate(buffers)}
        message = _decode(body, tensors, pickles, math.inf if pickles else _DEEPEST)
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise Garbled(f"its header is malformed ({type(error).__name__})") from error
    for buffer, (dtype, _, _) in zip(buffers, layouts):
        read_into(buffer.numpy().data)
        if dtype == "bool":
            buffer.clamp_(max=1)
    return message


def _integer(digits: str) -> int:
    """Larger ones overflow a float, and can be made to collide as keys."""
    if len(digits) > 20:
        raise ValueError("too large")
    return int(digits)


def _size(dtype: str, shape: list[int], order: list[int]) -> int:
    if type(shape) is not list or len(shape) > _MOST_AXES or any(type(size) is not int or size < 0 for size in shape):
        raise ValueError("bad shape")
    if sorted(order) != list(range(len(shape))):
        raise ValueError("bad order")
    return int(math.prod(shape) * _DTYPES[dtype].itemsize)


def _shaped(buffer: torch.Tensor, dtype: str, shape: list[int], order: list[int]) -> torch.Tensor:
    if not buffer.numel():
        return torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
    stored = buffer.view(_DTYPES[dtype]).view([shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(len(order))])


def _decode(value: Any, tensors: dict[int, torch.Tensor], pickles: bool, depth: float) -> Any:
    """A tensor is handed out once, so that a short header cannot multiply the judge's work."""

    def inner(item: Any) -> Any:
        return _decode(item, tensors, pickles, depth - 1)

    if depth < 0:
        raise ValueError("too deep")
    if isinstance(value, list):
        return [inner(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors.pop(content)
    if kind == "tuple":
        return tuple(inner(item) for item in content)
    if kind == "dict" and all(type(key) in (str, int) for key, _ in content):
        return {key: inner(item) for key, item in content}
    if kind == "view" and pickles:
        return inner(content[0]).as_strided(*content[1:])
    if kind == "pickle" and pickles:
        return pickle.loads(base64.b64decode(content))
    raise ValueError(kind)
