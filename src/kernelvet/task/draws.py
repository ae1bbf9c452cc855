"""Catching the random draws inside a task's input function, so that what it does to them is kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelvet.task.task import Draw, Edit, Sizes
from kernelvet.tensors import Watcher, op_name

_NORMAL = frozenset({"randn", "randn_like", "normal", "normal_"})
_UNIFORM = frozenset({"rand", "rand_like", "uniform_"})
_INTEGER = frozenset({"randint", "randint_like"})


def dimension_knob(size: int) -> str:
    """The knob that resizes every dimension of this size."""
    return f"dimension {size}"


def axis_knob(axis: int) -> str:
    """The knob that resizes one axis of the first input, and of the inputs shaped like it."""
    return f"axis {axis}"


class Resizer:
    """Applies the dimension and axis knobs to the shapes of successive draws."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = dict(sizes)
        self.first: list[int] | None = None

    def __call__(self, shape: Sequence[int]) -> list[int]:
        tied = [self.sizes.get(dimension_knob(size), size) for size in shape]
        self.first = tied if self.first is None else self.first
        if tied != self.first:
            return tied
        return [self.sizes.get(axis_knob(axis), size) for axis, size in enumerate(tied)]


class _Draws(Watcher):
    def __init__(self, edit: Edit, sizes: Sizes) -> None:
        super().__init__()
        self.edit = edit
        self.resize = Resizer(sizes)
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op_name(func)
        kwargs = kwargs or {}
        if name not in _NORMAL | _UNIFORM | _INTEGER:
            return func(*args, **kwargs)
        names = [argument.name for argument in func._schema.arguments]
        args = [self.resize(arg) if key == "size" else arg for key, arg in zip(names, args)]
        result = func(*args, **kwargs)
        given = {**dict(zip(names, args)), **kwargs}
        if name in _NORMAL:
            draw = Draw(self.count)
        elif name in _UNIFORM:
            draw = Draw(self.count, given.get("from", 0.0), given.get("to", 1.0))
        else:
            draw = Draw(self.count, int(given.get("low", 0)), int(given["high"]))
        self.count += 1
        self.edit(draw, result)
        return result


def drawing(get_inputs: Callable[[], Any], sizes: Sizes) -> Callable[[Edit, int], list[Any]]:
    """Turn a task's input function into a variant's."""

    def inputs(edit: Edit, sample: int) -> list[Any]:
        with _Draws(edit, sizes):
            drawn = get_inputs()
        if isinstance(drawn, torch.Tensor):
            return [drawn]
        if not isinstance(drawn, list | tuple):
            raise TypeError(f"the inputs must be a list of arguments, not {type(drawn).__name__}")
        return list(drawn)

    return inputs
