"""Checked access to the storages of a launch's tensors.

Inside a kernel a pointer is an int64 that counts elements in a window of its own for each argument. Its upper bits
so tell which argument it derives from, however far it strays, and even if it lands in another tensor.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kernelvet.runner.cpu.formats import Array
from kernelvet.runner.cpu.state import Stray, cannot_run

_WINDOW_BITS = 48
_HALF_WINDOW = 1 << _WINDOW_BITS - 1


@dataclass
class _Buffer:
    argument: str
    address: int
    start: int  # bytes from the storage's address to the argument's
    data: Array
    views: dict[type, Array] = field(default_factory=dict)

    def view(self, stored: type) -> Array:
        if stored not in self.views:
            size = np.dtype(stored).itemsize
            self.views[stored] = self.data[: len(self.data) // size * size].view(stored)
        return self.views[stored]


def _window(pointer: Any) -> Any:
    return (pointer + _HALF_WINDOW) >> _WINDOW_BITS


class Memory:
    def __init__(self, kernel: str, record: Callable[[Stray], None]) -> None:
        self._kernel = kernel
        self._record = record
        # Window 0 holds the addresses that derive from no argument, unchanged.
        self._buffers: dict[int, _Buffer] = {}

    def attach(self, argument: str, tensor: torch.Tensor, size: int) -> int:
        """Returns the pointer to the tensor's first element. The caller keeps the tensor alive."""
        storage = tensor.untyped_storage()
        start = int(tensor.storage_offset()) * tensor.element_size()
        if storage.device.type != "cpu" or start % size:
            raise cannot_run(f"a kernel on the tensor given as {argument}")
        address, data = storage.data_ptr(), np.empty(0, np.uint8)
        if address:
            layout = {"version": 3, "data": (address, False), "shape": (storage.nbytes(),), "typestr": "|u1"}
            data = np.asarray(SimpleNamespace(__array_interface__=layout))
        window = len(self._buffers) + 1
        self._buffers[window] = _Buffer(argument, address, start, data)
        return (window << _WINDOW_BITS) + start // size

    def to_address(self, pointer: Array, size: int) -> Array:
        window, address = _window(pointer), pointer * size
        for number, buffer in self._buffers.items():
            address = np.where(window == number, (pointer - (number << _WINDOW_BITS)) * size + buffer.address, address)
        return address

    def from_address(self, address: Array, size: int) -> Array:
        pointer = self._exact(address, size)
        for number, buffer in self._buffers.items():
            offset = address - buffer.address
            inside = (offset >= 0) & (offset < len(buffer.data))
            pointer = np.where(inside, offset // size + (number << _WINDOW_BITS), pointer)
        return pointer

    def recast(self, pointer: Array, size: int, new_size: int) -> Array:
        base = _window(pointer) << _WINDOW_BITS
        return base + self._exact((pointer - base) * size, new_size)

    @staticmethod
    def _exact(offset: Array, size: int) -> Array:
        if (offset % size).any():
            raise cannot_run("a cast to a misaligned pointer")
        return offset // size

    def _locate(self, pointer: Array, stored: type) -> tuple[Array, Array] | None:
        """The storage that the first lane derives from, and every lane's index in it."""
        window = _window(pointer.item(0))
        buffer = self._buffers.get(window)
        return None if buffer is None else (buffer.view(stored), pointer - (window << _WINDOW_BITS))

    def load(self, pointer: Array, live: Array | None, stored: type) -> Array:
        """What the lanes that are not live hold is unspecified."""
        if found := self._locate(pointer, stored):
            view, index = found
            if index.view(np.uint64).max() < len(view):
                return view.take(index, mode="wrap")
            if live is not None:
                index = index * live
                if index.view(np.uint64).max() < len(view):
                    return view.take(index, mode="wrap")
        pointer, live = np.broadcast_arrays(pointer, True if live is None else live)
        out = self.unreadable(int(live.sum()), stored)
        for view, index, lanes in self.resolve(pointer[live], stored, write=False):
            out[lanes] = view[index]
        result: Array = np.zeros(pointer.shape, stored)
        result[live] = out
        return result

    def store(self, pointer: Array, value: Array, live: Array | None) -> int:
        """Returns the number of lanes that it took."""
        if live is not None:
            pointer, value, live = np.broadcast_arrays(pointer, value, live)
            pointer, value = pointer[live], value[live]
        elif pointer.shape != value.shape:
            pointer, value = np.broadcast_arrays(pointer, value)
        value = value.ravel()
        for view, index, lanes in self.resolve(pointer.ravel(), value.dtype.type, write=True):
            view[index] = value[lanes]
        return pointer.size if live is None else live.size

    @staticmethod
    def unreadable(count: int, stored: type) -> Array:
        return np.full(count * np.dtype(stored).itemsize, 0xFF, np.uint8).view(stored)

    def resolve(self, pointer: Array, stored: type, write: bool) -> Iterator[tuple[Array, Array, Array | slice]]:
        """For each storage that a flat list of pointers reaches: its elements, the indices, and the lanes they are for.

        Lanes out of bounds are recorded and left out.
        """
        if not pointer.size:
            return
        found = self._locate(pointer, stored)
        if found and found[1].view(np.uint64).max() < len(found[0]):
            yield *found, slice(None)
            return
        windows = _window(pointer)
        if not windows.all():
            raise cannot_run("an access through an address that is in none of the kernel's arguments")
        # A wild 64-bit offset leaves every window. It is charged to the argument whose window is nearest.
        windows = windows.clip(1, len(self._buffers))
        for window in np.unique(windows).tolist():
            buffer, lanes = self._buffers[window], np.flatnonzero(windows == window)
            view, index = buffer.view(stored), pointer[lanes] - (window << _WINDOW_BITS)
            inside = index.view(np.uint64) < len(view)
            if not inside.all():
                outside = index[~inside]
                offset = int(outside[0]) - buffer.start // view.itemsize
                self._record(Stray(self._kernel, write, buffer.argument, offset, len(outside)))
            yield view, index[inside], lanes[inside]
