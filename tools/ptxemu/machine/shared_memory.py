"""A block's shared memory."""

from collections.abc import Sequence

import numpy as np

from ptxemu.errors import Hazard
from ptxemu.machine.order import Access, Order, Stream
from ptxemu.machine.shadow import Shadow
from ptxemu.parse import Instruction

BASE = 1024  # the hardware keeps the first kilobyte, so a kernel's own memory starts here
LIMIT = 232_448
CHUNK = 16  # the unit that swizzling moves


def swizzled(addresses: np.ndarray, width: int) -> np.ndarray:
    """Where bytes lie under the swizzle of 32, 64 or 128 bytes: address bits 7 and up are added into bits 4 and up."""
    return addresses ^ ((addresses >> 7) % (max(width, CHUNK) // CHUNK) << 4)


def check_aligned(addresses: np.ndarray, size: int, space: str) -> None:
    if (addresses & (size - 1)).any():
        wrong = addresses[addresses % size != 0].flat[0]
        raise Hazard(f"the {space} address {wrong:#x} is not a multiple of {size}")


class SharedMemory:
    """Hazards are tracked in cells of `grain` bytes, the size of the kernel's narrowest access."""

    def __init__(self, size: int, grain: int, order: Order, listing: Sequence[Instruction]) -> None:
        self._end, self._grain = BASE + size, grain
        self.bytes = np.full(-(-self._end // CHUNK) * CHUNK, 0xFF, np.uint8)
        self.shadow = Shadow(order, listing, self.bytes.size // grain, self._place, fenced=Stream.FENCED_SHARED)

    def _place(self, cell: int) -> str:
        return f"byte {cell * self._grain - BASE} of shared memory"

    def cells(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """The cells of `size` bytes at each address, one row for each. The addresses must be aligned and in bounds."""
        lowest, highest = addresses.min(), addresses.max()
        if lowest < BASE or highest + size > self._end:
            wrong = (lowest if lowest < BASE else highest) - BASE
            raise Hazard(f"out of bounds: {size} bytes at {wrong}, in {self._end - BASE} bytes of shared memory")
        check_aligned(addresses, size, "shared")
        return addresses.reshape(-1, 1) // self._grain + np.arange(size // self._grain)

    def get(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """The bytes at each address, along a new last axis. Nothing is checked."""
        return self.bytes.reshape(-1, size).take(addresses // size, axis=0)

    def put(self, addresses: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[-1]
        self.bytes.reshape(-1, size)[addresses // size] = data

    def store(self, addresses: np.ndarray, data: np.ndarray, access: Access) -> None:
        """An ordinary store. Triton has several warps store a replicated value to one place, which is no race."""
        size = data.shape[-1]
        cells = self.cells(addresses, size)
        as_cells = f"u{self._grain}"
        self.shadow.write(cells, access, may_clash=self.get(addresses, size).view(as_cells) != data.view(as_cells))
        self.put(addresses, data)
        lost = self.get(addresses, size) != data
        if lost.any():
            address = addresses[lost.any(axis=1)][0]
            raise Hazard(f"two threads store different values to byte {address - BASE} of shared memory")
