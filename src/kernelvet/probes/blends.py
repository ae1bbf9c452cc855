"""Fresh inputs that cost little to make: points between two of the task's own draws.

A point between two draws keeps their range, zeros, symmetry and sums. Labels, masks and packed bits cannot be blended,
so they are taken whole from the nearer draw.
"""

from __future__ import annotations

from typing import Any, Literal

import torch

from kernelvet.tensors import leaves, map_tensors, span, tensors_in

Manner = Literal["blend", "pick", "keep"]

ENDS = (0, 1)  # the samples that are blended
SAMPLES = range(2**32, 2**32 + 2**24)  # each names one blend
_LOOKED_AT = 2**12


def manners(first: list[Any], second: list[Any]) -> list[Manner]:
    """For each tensor. Where the draws differ in more than values, whole tensors may depend on that, and are kept."""
    if _outline(first) != _outline(second):
        return ["keep"] * len(tensors_in(first))
    return ["blend" if _smooth(a) and _smooth(b) else "pick" for a, b in zip(tensors_in(first), tensors_in(second))]


def _outline(arguments: list[Any]) -> list[Any]:
    def outline(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.shape, leaf.stride(), leaf.dtype
        return leaf if isinstance(leaf, bool | int | float | str) else type(leaf)

    return [outline(leaf) for _, leaf in leaves(arguments)]


def _smooth(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() < 2 or not tensor.numel():
        return False
    flat = span(tensor)
    some = flat[:: max(1, len(flat) // _LOOKED_AT) | 1]
    return bool((some != some.round()).any()) and all(bool(end.isfinite()) for end in flat.aminmax())


class Blender:
    """`values` is a call's arguments on the device, and `fill` changes them in place."""

    def __init__(self, first: list[Any], second: list[Any], manners: list[Manner], device: str) -> None:
        self._parts: list[tuple[Manner, torch.Tensor, torch.Tensor, torch.Tensor]] = []
        others = tensors_in(second)

        def place(tensor: torch.Tensor) -> torch.Tensor:
            index = len(self._parts)
            a = span(tensor).to(device)
            b = a if manners[index] == "keep" else span(others[index]).to(device)
            self._parts.append((manners[index], window := a.clone(), a, b))
            return window.as_strided(tensor.shape, tensor.stride())

        self.values: list[Any] = map_tensors(place, first)

    def fill(self, sample: int) -> None:
        weight = (sample - SAMPLES.start) / len(SAMPLES)
        for manner, window, a, b in self._parts:
            if manner == "blend":
                torch.lerp(a, b, weight, out=window)
            else:
                window.copy_(a if weight < 0.5 else b)


def blended(first: list[Any], second: list[Any], sample: int, device: str) -> list[Any]:
    """On the host, with the bits that a runner on `device` gets."""
    blender = Blender(first, second, manners(first, second), device)
    blender.fill(sample)
    return list(map_tensors(lambda t: span(t).cpu().as_strided(t.shape, t.stride()), blender.values))
