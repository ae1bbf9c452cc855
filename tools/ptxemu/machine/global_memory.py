"""Global memory: the tensors that a launch was given."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ptxemu.errors import Hazard
from ptxemu.machine.order import AGENT_SHIFT, Access, Order, Stream
from ptxemu.machine.shadow import Shadow
from ptxemu.machine.shared_memory import check_aligned
from ptxemu.parse import Instruction

_WIDEST = 32  # bytes in one access
_SPACING = 1 << 42  # between buffers as the kernel sees them, so that no stray access lands in a neighbour


@dataclass(frozen=True)
class Span:
    """The addresses from a tensor's first element to the end of its last."""

    name: str
    start: int
    end: int
    dtype: torch.dtype

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> "Span":
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        size = (last + 1) * tensor.element_size() if tensor.numel() else 0
        return Span(name, tensor.data_ptr(), tensor.data_ptr() + size, tensor.dtype)


class Buffer:
    """A span of the host's memory, seen from `origin` on, with the block and instruction that wrote each element."""

    def __init__(self, host: Span, origin: int) -> None:
        host_origin = host.start // _WIDEST * _WIDEST
        self.host, self.origin, self.grain = host, origin, host.dtype.itemsize
        self.span = span = replace(host, start=host.start - host_origin + origin, end=host.end - host_origin + origin)
        size = -(-(span.end - self.origin) // _WIDEST) * _WIDEST
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(host_origin))
        self.writers = np.zeros(size // self.grain, np.int64)
        self.shadow: Shadow | None = None  # the running block's own writes, once it has made one

    def place(self, cell: int) -> str:
        return f"element {(self.origin + cell * self.grain - self.span.start) // self.grain} of {self.span.name}"

    def cells(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return (addresses.reshape(-1, 1) - self.origin) // self.grain + np.arange(max(size // self.grain, 1))

    def get(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return self.bytes.reshape(-1, size).take((addresses - self.origin) // size, axis=0)

    def put(self, addresses: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[-1]
        self.bytes.reshape(-1, size)[(addresses - self.origin) // size] = data


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Tensors that overlap, such as slices of one projection, are one buffer."""
    merged: list[Span] = []
    for span in sorted((span for span in spans if span.end > span.start), key=lambda span: span.start):
        if not merged or span.start >= merged[-1].end:
            merged.append(span)
            continue
        last = merged[-1]
        narrowest = min(last.dtype, span.dtype, key=lambda dtype: dtype.itemsize)
        merged[-1] = replace(last, name=f"{last.name}/{span.name}", end=max(last.end, span.end), dtype=narrowest)
    return merged


class GlobalMemory:
    def __init__(self, spans: Iterable[Span], listing: Sequence[Instruction]) -> None:
        self._buffers = [Buffer(span, number * _SPACING) for number, span in enumerate(_merged(spans), 1)]
        self._listing = listing
        self._blocks: list[tuple[int, ...]] = [()]  # the index of each block so far; number 0 stands for none
        self._order = Order(0)

    def address_of(self, host_address: int) -> int:
        """Where the kernel finds a tensor. An empty one is at a null pointer."""
        for buffer in self._buffers:
            if buffer.host.start <= host_address < buffer.host.end:
                return host_address - buffer.host.start + buffer.span.start
        return 0

    def begin_block(self, index: tuple[int, ...], order: Order) -> None:
        self._blocks.append(index)
        self._order = order
        for buffer in self._buffers:
            buffer.shadow = None

    def locate(self, addresses: np.ndarray, size: int) -> Buffer:
        """The one buffer that holds `size` bytes at each address."""
        check_aligned(addresses, size, "global")
        lowest, highest = int(addresses.min()), int(addresses.max())
        for buffer in self._buffers:
            if buffer.span.start <= lowest and highest + size <= buffer.span.end:
                return buffer
        if not self._buffers:
            raise Hazard(f"out of bounds: {size} bytes at {lowest:#x}, in a launch that was given no tensor")
        span = min((each.span for each in self._buffers), key=lambda s: max(s.start - lowest, lowest - s.end + 1))
        wrong = (lowest if lowest < span.start else highest) - span.start
        raise Hazard(f"out of bounds: {size} bytes at byte {wrong} of {span.name}, which has {span.end - span.start}")

    def note_read(self, buffer: Buffer, addresses: np.ndarray, size: int, access: Access) -> None:
        cells = buffer.cells(addresses, size)
        self._refuse_other_blocks(buffer, cells, buffer.writers[cells], "reads")
        if buffer.shadow is not None:
            buffer.shadow.read(cells, access)

    def note_write(self, buffer: Buffer, addresses: np.ndarray, data: np.ndarray, access: Access) -> None:
        """As in shared memory, storing the value that is already there is no race."""
        size = data.shape[-1]
        cells = buffer.cells(addresses, size)
        changes = (buffer.get(addresses, size) != data).any(axis=1, keepdims=True)
        self._refuse_other_blocks(buffer, cells, buffer.writers[cells] * changes, "overwrites")
        if buffer.shadow is None:
            size = buffer.writers.size
            buffer.shadow = Shadow(
                self._order, self._listing, size, buffer.place, fenced=Stream.FENCED_GLOBAL, keeps_reads=False
            )
        buffer.shadow.write(cells, access, changes)
        buffer.writers[cells] = (len(self._blocks) - 1) << AGENT_SHIFT | int(access.stamps[0, 0]) % 2**AGENT_SHIFT

    def _refuse_other_blocks(self, buffer: Buffer, cells: np.ndarray, writers: np.ndarray, verb: str) -> None:
        if not writers.any():
            return
        foreign = (writers != 0) & (writers >> AGENT_SHIFT != len(self._blocks) - 1)
        if foreign.any():
            block, pc = divmod(int(writers[foreign][0]), 2**AGENT_SHIFT)
            raise Hazard(
                f"{verb} {buffer.place(cells[foreign][0])}, written by block {self._blocks[block]} at "
                f"{self._listing[pc]}: blocks run in no order"
            )

    def written_nan(self) -> str | None:
        """A place where the running block has stored a NaN."""
        for buffer in self._buffers:
            if buffer.shadow is not None and buffer.span.dtype.is_floating_point:
                cells = np.flatnonzero(buffer.shadow.writes)
                nan = torch.from_numpy(buffer.bytes).view(buffer.span.dtype)[cells].isnan().numpy()
                if nan.any():
                    return buffer.place(cells[nan][0])
        return None
