"""Blackwell's tensor memory: 128 lanes of 512 columns of 32 bits. An address is its lane << 16 | its column."""

from collections.abc import Sequence

import numpy as np

from ptxemu.errors import Hazard
from ptxemu.machine.order import Access, Order
from ptxemu.machine.shadow import Shadow
from ptxemu.parse import Instruction

LANES, COLUMNS = 128, 512
BAND = 16  # every instruction touches a column in whole bands of this many lanes, so a band of a column is one cell
_BANDS = LANES // BAND


def _place(cell: int) -> str:
    band, column = divmod(cell, COLUMNS)
    return f"column {column} of tensor memory (lanes {band * BAND} to {band * BAND + BAND - 1})"


class TensorMemory:
    def __init__(self, order: Order, listing: Sequence[Instruction]) -> None:
        self.words = np.full((LANES, COLUMNS), 0xFFFFFFFF, np.uint32)
        # The ISA asks for fences around each hand-over, but Triton emits none. A kernel that has any must have all.
        fences = any(instruction.opcode.startswith("tcgen05.fence") for instruction in listing)
        self.shadow = Shadow(order, listing, _BANDS * COLUMNS, _place, tensor_fences=fences)
        self.allocations: dict[int, tuple[int, Instruction]] = {}
        self.may_allocate = True
        self._allocated = np.zeros(COLUMNS, bool)
        self._pipeline = np.zeros(_BANDS * COLUMNS, np.int64)

    def allocate(self, columns: int, instruction: Instruction) -> int:
        """Takes the highest free columns, so that a kernel which assumes address 0 is caught."""
        if not self.may_allocate:
            raise Hazard("tensor memory is allocated after tcgen05.relinquish_alloc_permit")
        if columns not in (32, 64, 128, 256, 512):
            raise Hazard(f"an allocation is a power of two from 32 to 512 columns, not {columns}")
        for start in range(COLUMNS - columns, -1, -columns):
            if not self._allocated[start : start + columns].any():
                self._allocated[start : start + columns] = True
                self.allocations[start] = columns, instruction
                return start
        raise Hazard(f"deadlock: {columns} more columns of tensor memory will never be free")

    def free(self, address: int, columns: int, access: Access) -> None:
        if address not in self.allocations or self.allocations[address][0] != columns:
            raise Hazard(f"frees {columns} columns at {address:#x}, which is not an allocation of tensor memory")
        cells = self.cells(np.arange(_BANDS), np.arange(address, address + columns))
        self.write(cells, access)
        self.shadow.writes[cells] = 0
        self.words[:, address : address + columns] = 0xFFFFFFFF
        self._allocated[address : address + columns] = False
        del self.allocations[address]

    def cells(self, bands: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if columns.max() >= COLUMNS or not self._allocated[columns].all():
            wrong = next(column for column in columns if column >= COLUMNS or not self._allocated[column])
            raise Hazard(f"column {wrong} of tensor memory is not allocated")
        return (bands[:, None] * COLUMNS + columns).reshape(1, -1)

    def write(self, cells: np.ndarray, access: Access, pipeline: int = 0) -> None:
        """MMAs of one warp, accumulator and shape form a `pipeline`: they run in order with no wait between them."""
        self.shadow.write(cells, access, self._pipeline[cells] != pipeline if pipeline else None)
        self._pipeline[cells] = pipeline
