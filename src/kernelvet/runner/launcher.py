"""One C launcher for every Triton kernel.

Triton 3.6 builds a launcher with a C compiler for each signature, and an integer that is 1 changes the signature, so a
check would build dozens. The driver reads a kernel's parameters through pointers, and no more of them than the kernel
has. So Triton's own launcher for a row of 64-bit words serves every kernel whose arguments are plain.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

WORDS = 64
_OWN_ARGUMENTS = 4  # metadata and hooks, which come before the kernel's
_SCRATCH_WORDS = 2  # pointers that follow the kernel's arguments, and are null here
_INTEGERS = {"u1": range(2), "i1": range(2), "i32": range(-(2**31), 2**31), "i64": range(-(2**63), 2**63)}


def words(kinds: Sequence[Any], arguments: Sequence[Any]) -> list[int] | None:
    """None if an argument needs the kernel's own launcher, to be passed or to be refused."""
    if len(kinds) != len(arguments):
        return None
    row = []
    for kind, value in zip(kinds, arguments):
        if kind == "constexpr":
            continue
        if type(kind) is not str:
            return None
        if kind[0] == "*" and isinstance(value, torch.Tensor) and value.is_cuda:
            row.append(value.data_ptr())
        elif type(value) in (int, bool) and value in _INTEGERS.get(kind, ()):
            row.append(value % 2**64)
        elif kind == "fp32" and type(value) is float:
            row.append(int.from_bytes(bytes(ctypes.c_float(value)), sys.byteorder))
        else:
            return None
    return row + [0] * (WORDS - len(row)) if len(row) <= WORDS - _SCRATCH_WORDS else None


class _Launcher:
    shared = True

    def __init__(self, common: Callable[..., None], own: Callable[[Any, Any], Any], source: Any, metadata: Any) -> None:
        self._common, self._metadata = common, metadata
        self._kinds = list(source.signature.values())
        self._own = functools.cache(lambda: own(source, metadata))

    def __call__(self, x: int, y: int, z: int, stream: int, function: int, *rest: Any) -> None:
        metadata = self._metadata
        scratch = metadata.global_scratch_size or metadata.profile_scratch_size
        if scratch or not self.shared or (row := words(self._kinds, rest[_OWN_ARGUMENTS:])) is None:
            self._own()(x, y, z, stream, function, *rest)
            return
        flags = metadata.launch_cooperative_grid, metadata.launch_pdl
        self._common(x, y, z, stream, function, *flags, None, None, *rest[:_OWN_ARGUMENTS], *row)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._own(), name)


def stop_sharing() -> None:
    """A kernel's own launcher is slow to build, but quicker to call."""
    _Launcher.shared = False


def share(driver: Any, while_compiling: Callable[[Any], Any]) -> None:
    """Other releases of Triton keep their own launchers."""
    module = sys.modules[driver.launcher_cls.__module__]
    if getattr(module, "_BASE_ARGS_FORMAT", None) != "iiiKKppOOOOOO" or sys.byteorder != "little":
        return
    unused = ("global_scratch_size", "global_scratch_align", "profile_scratch_size", "profile_scratch_align")
    metadata = SimpleNamespace(**dict.fromkeys((*unused, "launch_cooperative_grid", "launch_pdl"), 0))
    common = driver.launcher_cls(SimpleNamespace(signature=dict.fromkeys(range(WORDS), "u64")), metadata).launch
    own = while_compiling(driver.launcher_cls)
    driver.launcher_cls = lambda *kernel: _Launcher(common, own, *kernel) if _Launcher.shared else own(*kernel)
