"""Device memory beside unmapped addresses, where a stray read faults even though it would change no output."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections import defaultdict
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from kernelvet.runner.arguments import Memory
from kernelvet.runner.signals import CannotJudge
from kernelvet.tensors import FILLER

_ALIGNMENT = 16  # what Triton specialises on, and what the widest load needs
_UNMAPPED = 2**28  # bytes on each side
_BAND = 2**12
_PINNED = _ON_DEVICE = 1
_READ_WRITE = 3


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        *((name, c_int) for name in ("type", "handle_types", "location", "device")),
        ("windows", c_void_p),
        ("flags", c_uint64),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise CannotJudge(f"memory cannot be fenced here: {error}") from None


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_driver(), name)(*arguments):
        raise CannotJudge(f"memory cannot be fenced here: {name} returned {code}")


def _properties() -> _Properties:
    return _Properties(_PINNED, 0, _ON_DEVICE, torch.cuda.current_device())


@functools.cache
def _page() -> int:
    size = c_size_t()
    _call("cuMemGetAllocationGranularity", byref(size), byref(_properties()), 0)
    return size.value


def _map(size: int) -> int:
    reserved, handle, none = c_uint64(), c_uint64(), c_uint64(0)
    _call("cuMemAddressReserve", byref(reserved), c_size_t(size + 2 * _UNMAPPED), c_size_t(0), none, none)
    start = c_uint64(reserved.value + _UNMAPPED)
    _call("cuMemCreate", byref(handle), c_size_t(size), byref(_properties()), none)
    _call("cuMemMap", start, c_size_t(size), c_size_t(0), handle, none)
    _call("cuMemRelease", handle)  # The mapping keeps the memory.
    access = (c_int * 3)(_ON_DEVICE, torch.cuda.current_device(), _READ_WRITE)
    _call("cuMemSetAccess", start, c_size_t(size), access, c_size_t(1))
    return start.value


_spare: defaultdict[int, list[int]] = defaultdict(list)  # by size: mappings that no tensor uses


class _Mapping:
    """The tensors made from it keep it alive."""

    def __init__(self, size: int) -> None:
        start = _spare[size].pop() if _spare[size] else _map(size)
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
        weakref.finalize(self, _spare[size].append, start)


def fenced(size: int, at_end: bool) -> Memory:
    """`size` bytes that end, or start, where the mapping does."""
    total = max(1, -(-size // _page())) * _page()
    block = torch.as_tensor(_Mapping(total), device="cuda")
    start = (total - size) // _ALIGNMENT * _ALIGNMENT if at_end and size else 0
    end = start + size
    block[max(0, start - _BAND) : end + _BAND].fill_(FILLER)
    return Memory(block.untyped_storage()[start:end], block[max(0, start - _BAND) : start], block[end : end + _BAND])


def release() -> None:
    """Hand back the large mappings that are no longer used."""
    with contextlib.suppress(CannotJudge):
        for size, starts in _spare.items():
            while starts and size > _page():
                start = starts.pop()
                _call("cuMemUnmap", c_uint64(start), c_size_t(size))
                _call("cuMemAddressFree", c_uint64(start - _UNMAPPED), c_size_t(size + 2 * _UNMAPPED))
