"""Runs one launch: passes the arguments as Triton's launcher would, then the grid in batches."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kernelvet.runner.cpu.batch import OP_COST, Batch
from kernelvet.runner.cpu.binder import Module
from kernelvet.runner.cpu.formats import Array, format_of
from kernelvet.runner.cpu.memory import Memory
from kernelvet.runner.cpu.state import Interpreter, cannot_run
from kernelvet.runner.cpu.ttir import Type
from kernelvet.runner.signals import DeviceFault

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_BATCH_LANES = 1 << 16  # enough to hide numpy's cost for a call, and few enough to stay in cache
_LAUNCH_COST = 40 * OP_COST


def checked_grid(sizes: Sequence[Any]) -> tuple[int, int, int]:
    x, y, z = grid = tuple(map(operator.index, sizes))
    # Triton's launcher skips the call unless the product is positive.
    if x * y * z > 0 and not all(0 < size <= limit for size, limit in zip(grid, _GRID_LIMITS)):
        raise DeviceFault(f"CUDA error: invalid argument: the grid {grid} exceeds the limits {_GRID_LIMITS}")
    return x, y, z


def flatten(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The parameters of the lowered kernel that one argument becomes."""
    if isinstance(kind, tuple):
        for index, item in enumerate(kind):
            yield from flatten(f"{name}[{index}]", item, value[index])
    elif kind.startswith("tensordesc"):
        layout = [*value.shape, *value.strides]
        rounding = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
        for part in (value.base, *layout, value.padding == "nan", *rounding, *layout):
            yield name, part
    elif kind != "constexpr":
        yield name, value


def _parameter(memory: Memory, name: str, kind: Type, value: Any) -> Array:
    form = format_of(kind.element)
    if kind.pointer:
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)  # of triton.reinterpret
        if not isinstance(tensor, torch.Tensor):
            raise cannot_run(f"a kernel on the {type(value).__name__} given as {name}")
        return np.array([memory.attach(name, tensor, form.size)], np.int64)
    if kind.element[0] == "i":
        return np.array([operator.index(value) % 2**64], np.uint64).astype(form.held)
    return form.convert(np.array([float(value)]))


def launch(
    state: Interpreter, name: str, module: Module, grid: tuple[int, int, int], arguments: list[tuple[str, Any]]
) -> None:
    memory = Memory(name, state.record)
    batch = Batch(name, grid, memory, state.budget - state.work, work=_LAUNCH_COST)
    # A program that waits for another must find it finished, not paused in the same batch.
    width = 1 if module.polls else max(1, _BATCH_LANES // module.lanes)
    count = math.prod(grid)
    # The torch calls made here are the kernel's insides, which no mode of the caller's may see.
    with np.errstate(all="ignore"), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        try:
            given = [
                _parameter(memory, argument, kind, value)
                for kind, (argument, value) in zip(module.parameters, arguments, strict=True)
            ]
            for start in range(0, count, width):
                batch.programs = programs = range(start, min(start + width, count))
                module.entry(batch, given)
                batch.expect((batch.work - _LAUNCH_COST) / programs.stop * (count - programs.stop))
        finally:
            state.work += int(batch.work)
