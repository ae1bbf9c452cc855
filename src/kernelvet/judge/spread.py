"""Asking the reference how far the contract lets NaN and infinity spread."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kernelvet.errors import UsageError, one_line


def excused(
    model: Any, methods: Iterable[str], inputs: dict[str, Tensor], results: dict[str, Tensor]
) -> dict[str, Tensor]:
    """By result: true where any of the model's methods lets it be non-finite. Empty if all the results are finite."""
    spoilt = {name: ~result.isfinite().cpu() for name, result in results.items() if result.is_floating_point()}
    masks: dict[str, Tensor] = {}
    for method in methods:
        for name, mask in _ask(model, method, inputs, spoilt).items():
            masks[name] = mask | masks.get(name, False)
    if not any(mask.any() for mask in spoilt.values()):
        return {}
    return {name: mask.to(results[name].device) for name, mask in masks.items()}


def _ask(model: Any, method: str, inputs: dict[str, Tensor], spoilt: dict[str, Tensor]) -> dict[str, Tensor]:
    function = getattr(model, method, None)
    if not callable(function):
        raise UsageError(f"the contract's spread names {method!r}, but the reference has no such method")
    try:
        masks = function(*({name: t.clone() for name, t in tensors.items()} for tensors in (inputs, spoilt)))
    except Exception as error:
        raise UsageError(f"the reference's {method} raises {one_line(error)}") from None
    if not isinstance(masks, dict) or not masks.keys() <= spoilt.keys():
        raise UsageError(f"the reference's {method} must return a dict with keys among: {', '.join(spoilt)}")
    for name, mask in masks.items():
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != spoilt[name].shape:
            raise UsageError(
                f"the reference's {method} must give {name} a bool mask of shape {list(spoilt[name].shape)}"
            )
    return masks
