"""TMA descriptors for the three shapes of tensor that the kernels move. An absent tensor has none."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from gatedscan.native.kernels.transfers import SWIZZLED, C

_ALIGNMENT = 16  # bytes, of an address and of a stride
# For rows out of bounds, Blackwell's TMA may probe up to 128 KiB past the base of a tensor that claims to be larger
# than that, as every ragged one does. The memory must be there, also if the probe starts at the next such boundary.
_PROBED = 256 << 10
_RAGGED, _UNSWIZZLED = NVMMASharedLayout(128, 16, rank=4), NVMMASharedLayout(0, 32, 1)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take longer than a small call's kernels, and this module has seen to what they check."""


@functools.lru_cache(maxsize=256)
def _ragged(width: int, stride: int, columns: int) -> tuple[list[int], list[int], list[int]]:
    """The shape, strides and block. They do not depend on the number of tokens."""
    rows = torch.empty_strided((1, width), (stride, 1), dtype=torch.bfloat16, device="meta")
    found = create_ragged_descriptor(rows, [C.value, columns])
    return found.shape, found.strides, found.block_shape


def tokens(x: Tensor | None, columns: int, stride: int | None = None) -> Any:
    """For [C, columns] tiles of [B, T, heads, channels], whose tokens lie `stride` apart.

    The descriptor is ragged: each copy says where its chunk ends. Where TMA cannot address x, it gets a copy.
    """
    if x is None:
        return None
    _, _, heads, size = x.shape
    width = heads * size
    stride = width if stride is None else stride
    if stride < width or not _addressable(x, stride):
        room = x.new_empty(max(x.numel(), _PROBED // x.itemsize))
        x, stride = room[: x.numel()].view(x.shape).copy_(x), width
    return _Descriptor(x, *_ragged(width, stride, columns), _RAGGED)


def _addressable(x: Tensor, stride: int) -> bool:
    if x.data_ptr() % _ALIGNMENT or stride * x.itemsize % _ALIGNMENT:
        return False
    return x.nbytes >= _PROBED or x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize >= _PROBED


def deliver(descriptor: Any, x: Tensor) -> None:
    """Brings x up to date after a kernel has written through its descriptor."""
    if descriptor.base.data_ptr() != x.data_ptr():
        x.copy_(descriptor.base)


def matrices(x: Tensor, rows: int) -> Any:
    """For this many whole rows of a stack of matrices."""
    width = x.shape[-1]
    return _Descriptor(x, [x.numel() // width, width], [width, 1], [rows, width], SWIZZLED.value)


def vectors(x: Tensor | None) -> Any:
    """For one row of a float32 table."""
    return None if x is None else _Descriptor(x, [x.numel()], [1], [x.shape[-1]], _UNSWIZZLED)
