"""Shared-memory matrix descriptors: where an MMA finds one operand's 32 bytes of K for each row.

The layouts are the canonical ones of the PTX ISA, which wgmma and tcgen05.mma share.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ptxemu.errors import Hazard, Unsupported
from ptxemu.isa.formats import matrix_elements
from ptxemu.machine.shared_memory import CHUNK, SharedMemory, swizzled

_HOPPER_SWIZZLES = {0: 0, 1: 128, 2: 64, 3: 32}
_BLACKWELL_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}
_OFFSET_FIELDS = 0x3FFF_3FFF_3FFF
_BASE_OFFSET = 7 << 49
_BLACKWELL_VERSION = 1 << 46


@dataclass(frozen=True, eq=False)
class Operand:
    """`chunks` holds the address of each 16 bytes: [row, half of K], or [k, 8 rows] if it is transposed."""

    chunks: np.ndarray
    transposed: bool
    kind: str

    def values(self, shared: SharedMemory) -> np.ndarray:
        """A row of K numbers for each row of A or column of B."""
        data = shared.get(self.chunks, CHUNK)
        values = matrix_elements(data.reshape(len(data), -1), self.kind)
        return values.T if self.transposed else values

    def chunks_by_row(self) -> np.ndarray:
        return self.chunks.T if self.transposed else self.chunks


def _swizzle(descriptor: int, blackwell: bool) -> int:
    mode_shift, modes = (61, _BLACKWELL_SWIZZLES) if blackwell else (62, _HOPPER_SWIZZLES)
    mode, rest = divmod(descriptor, 1 << mode_shift)
    if rest & _BASE_OFFSET or (blackwell and mode == 1):
        raise Unsupported(f"the matrix descriptor {descriptor:#x} has a base offset or 32-byte atoms")
    # Triton sets Blackwell's version bit on Hopper too, where the field is unused.
    fixed = rest & ~_OFFSET_FIELDS if blackwell else rest & ~_OFFSET_FIELDS | _BLACKWELL_VERSION
    if mode not in modes or fixed != _BLACKWELL_VERSION:
        raise Hazard(f"the matrix descriptor {descriptor:#x} has a wrong fixed field or swizzle mode")
    return modes[mode]


@functools.lru_cache(maxsize=4096)
def operand(descriptor: int, rows: int, transposed: bool, kind: str, blackwell: bool) -> Operand:
    swizzle = _swizzle(descriptor, blackwell)
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    if transposed and kind == "tf32":
        raise Unsupported("a transposed tf32 operand")
    if transposed:
        k, group = np.ogrid[:16, : rows // 8]
        if swizzle:
            atom, within = np.divmod(group, swizzle // CHUNK)
            offsets = atom * leading + within * CHUNK + k // 8 * stride + k % 8 * swizzle
        else:
            offsets = group * stride + k // 8 * leading + k % 8 * CHUNK
    else:
        row, half = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * (swizzle or CHUNK) + half * (CHUNK if swizzle else leading)
    return Operand(swizzled(start + offsets, swizzle), transposed, kind)
