"""TMA descriptors for the three shapes of tensor that the kernels move. An absent tensor has none."""

from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from gatedscan.native.kernels.transfers import SWIZZLED, C

_ALIGNMENT = 16  # bytes, of an address and of a stride


def tokens(x: Tensor | None, columns: int, stride: int | None = None) -> Any:
    """For [C, columns] tiles of [B, T, heads, channels], whose tokens lie `stride` apart.

    The descriptor is ragged: each copy says where its chunk ends. An input that TMA cannot address is copied first.
    """
    if x is None:
        return None
    width = x.shape[2] * x.shape[3]
    flat = x.as_strided((x.shape[0] * x.shape[1], width), (width if stride is None else stride, 1))
    if flat.data_ptr() % _ALIGNMENT or flat.stride(0) * flat.element_size() % _ALIGNMENT or flat.stride(0) < width:
        flat = x.clone(memory_format=torch.contiguous_format).view(-1, width)
    ragged = create_ragged_descriptor(flat, [C.value, columns])
    return TensorDescriptor(flat, ragged.shape, ragged.strides, ragged.block_shape, NVMMASharedLayout(128, 16, rank=4))


def matrices(x: Tensor, rows: int) -> Any:
    """For this many whole rows of a stack of matrices."""
    return TensorDescriptor.from_tensor(x.view(-1, x.shape[-1]), [rows, x.shape[-1]], SWIZZLED.value)


def vectors(x: Tensor | None) -> Any:
    """For one row of a float32 table."""
    return None if x is None else TensorDescriptor.from_tensor(x.view(-1), [x.shape[-1]], NVMMASharedLayout(0, 32, 1))
