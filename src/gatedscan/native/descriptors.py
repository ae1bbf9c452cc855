"""TMA descriptors for the three shapes of tensor that the kernels move. An absent tensor has none."""

from typing import Any

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from gatedscan.native.kernels.transfers import SWIZZLED, C

_ALIGNMENT = 16  # bytes, of an address and of a stride
# For rows out of bounds, Blackwell's TMA may probe up to 128 KiB past the base of a tensor that claims to be larger
# than that, as every ragged one does. The memory must be there, also if the probe starts at the next such boundary.
_PROBED = 256 << 10


def tokens(x: Tensor | None, columns: int, stride: int | None = None) -> Any:
    """For [C, columns] tiles of [B, T, heads, channels], whose tokens lie `stride` apart.

    The descriptor is ragged: each copy says where its chunk ends. Where TMA cannot address x, it gets a copy.
    """
    if x is None:
        return None
    width = x.shape[2] * x.shape[3]
    flat = x.as_strided((x.shape[0] * x.shape[1], width), (width if stride is None else stride, 1))
    if not _addressable(flat):
        room = flat.new_empty(max(flat.numel(), _PROBED // flat.element_size()))
        flat = room[: flat.numel()].view(flat.shape).copy_(flat)
    ragged = create_ragged_descriptor(flat, [C.value, columns])
    return TensorDescriptor(flat, ragged.shape, ragged.strides, ragged.block_shape, NVMMASharedLayout(128, 16, rank=4))


def _addressable(x: Tensor) -> bool:
    aligned = x.data_ptr() % _ALIGNMENT == 0 and x.stride(0) * x.element_size() % _ALIGNMENT == 0
    owned = x.untyped_storage().nbytes() - x.storage_offset() * x.element_size()
    return aligned and x.stride(0) >= x.shape[1] and owned >= _PROBED


def deliver(descriptor: Any, x: Tensor) -> None:
    """Brings x up to date after a kernel has written through its descriptor."""
    if descriptor.base.data_ptr() != x.data_ptr():
        x.copy_(descriptor.base.view(x.shape))


def matrices(x: Tensor, rows: int) -> Any:
    """For this many whole rows of a stack of matrices."""
    return TensorDescriptor.from_tensor(x.view(-1, x.shape[-1]), [rows, x.shape[-1]], SWIZZLED.value)


def vectors(x: Tensor | None) -> Any:
    """For one row of a float32 table."""
    return None if x is None else TensorDescriptor.from_tensor(x.view(-1), [x.shape[-1]], NVMMASharedLayout(0, 32, 1))
