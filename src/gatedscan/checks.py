"""Refuses bad arguments by name. Nothing here reads a value from a GPU."""

import itertools
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from gatedscan.call import Backend

MAX_HEAD_SIZE = 256
MAX_HEADS = 2**16
MAX_LENGTH = 2**31 - 2**8
_ON_A_GPU = (torch.bfloat16, torch.float16, torch.float32)
_FLOATS = (*_ON_A_GPU, torch.float64)
_BACKENDS = get_args(Backend)


def check_backend(backend: Any) -> None:
    if not isinstance(backend, str) or backend not in _BACKENDS:
        raise ValueError(f'backend must be "auto", "portable" or "native", not {backend!r}')


def check_tensor(name: str, tensor: Any, q: Any, dtypes: Sequence[torch.dtype] = _FLOATS) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device} and q is on {q.device}; use {name}.to(q.device)")


def check_shape(name: str, tensor: Any, q: Tensor, axes: str, shape: Sequence[int]) -> None:
    check_tensor(name, tensor, q)
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {axes} = {list(shape)}")


def check_qkv(q: Any, k: Any, v: Any) -> None:
    for name, tensor, axes in (("q", q, "[B, T, H, K]"), ("k", k, "[B, T, H, K]"), ("v", v, "[B, T, HV, V]")):
        check_tensor(name, tensor, q, _ON_A_GPU if isinstance(q, Tensor) and q.is_cuda else _FLOATS)
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype} and q is {q.dtype}; give q, k and v one dtype")
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {axes}")
        if not 1 <= tensor.shape[3] <= MAX_HEAD_SIZE:
            raise ValueError(f"{name} has heads of size {tensor.shape[3]}; the size must be 1 to {MAX_HEAD_SIZE}")
        if not 1 <= tensor.shape[2] <= MAX_HEADS:
            raise ValueError(f"{name} has {tensor.shape[2]} heads; it must be {axes} with 1 to {MAX_HEADS} heads")
    check_shape("k", k, q, "[B, T, H, K]", q.shape)
    check_shape("v", v, q, "[B, T, HV, V]", (*q.shape[:2], *v.shape[2:]))
    if v.shape[2] % q.shape[2]:
        raise ValueError(f"v has {v.shape[2]} heads; that must be a multiple of q's {q.shape[2]}")
    if q.shape[1] > MAX_LENGTH:
        raise ValueError(f"q has {q.shape[1]} tokens; at most {MAX_LENGTH} fit in one call")


def check_packing(cu_seqlens: Any, q: Tensor) -> None:
    check_tensor("cu_seqlens", cu_seqlens, q, (torch.int32, torch.int64))
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens has shape {list(cu_seqlens.shape)}; it must be [N + 1] for N >= 1 sequences")
    if q.shape[0] != 1:
        raise ValueError(f"q has a batch of {q.shape[0]}; with cu_seqlens, pack the sequences into a batch of 1")


def check_offsets(name: str, offsets: Tensor, length: int) -> list[int]:
    bounds: list[int] = offsets.tolist()
    for earlier, later in itertools.pairwise([0, *bounds, length]):
        if later < earlier:
            raise ValueError(f"{name} must never fall, and must lie in 0 to T = {length}; {earlier} exceeds {later}")
    return bounds
