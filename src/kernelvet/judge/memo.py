"""Keeping what the judge has worked out for a task, within a budget, for its next probe and its next candidate."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner")


@dataclass
class Budget:
    """For each task. An element stands for about 16 bytes: the oracle keeps float64 bands beside each output."""

    on_host: int = 2**24
    on_device: int = 2**24
    tasks: int = 2


BUDGET = Budget()


class Shelf:
    def __init__(self) -> None:
        self._held: OrderedDict[Hashable, tuple[Any, int, int]] = OrderedDict()
        self._on_host = self._on_device = 0

    def get(self, key: Hashable, make: Callable[[], T], size: Callable[[T], tuple[int, int]]) -> T:
        """`size` gives the elements on the host and on the device. The newest entry stays until `trim`."""
        if key not in self._held:
            self.trim()
            on_host, on_device = size(value := make())
            self._held[key] = value, on_host, on_device
            self._on_host += on_host
            self._on_device += on_device
        self._held.move_to_end(key)
        return self._held[key][0]  # type: ignore[no-any-return]

    def trim(self) -> None:
        """Let go of what is too large to keep, and then of the oldest."""
        if self._on_host <= BUDGET.on_host and self._on_device <= BUDGET.on_device:
            return
        for key, (_, on_host, on_device) in list(self._held.items()):
            if 2 * on_host > BUDGET.on_host or on_device > BUDGET.on_device:
                self._drop(key)
        for key, (_, _, on_device) in list(self._held.items()):
            if self._on_host > BUDGET.on_host or (on_device and self._on_device > BUDGET.on_device):
                self._drop(key)

    def clear(self) -> None:
        for key in list(self._held):
            self._drop(key)

    def _drop(self, key: Hashable) -> None:
        _, on_host, on_device = self._held.pop(key)
        self._on_host -= on_host
        self._on_device -= on_device


def remembered(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """For a method with hashable arguments and a small result, which is kept as long as its object."""

    @functools.wraps(method)
    def recalled(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        results = vars(self).setdefault(f"_{method.__name__}_results", {})
        if (key := (args, *kwargs.items())) not in results:
            results[key] = method(self, *args, **kwargs)
        return results[key]  # type: ignore[no-any-return]

    return recalled
