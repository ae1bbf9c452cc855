"""The standard test: five random inputs at the task's own shape, and allclose."""

from __future__ import annotations

import math
from typing import Any

import torch

from kernelvet.runner.profiles.bench import Bench, Inapplicable, Outcome, Raised, pieces
from kernelvet.tensors import dtype_name, named_outputs

TOLERANCES = ("1e-2", "1e-4")
_SEED, _TRIALS = 42, 5


def run(bench: Bench) -> list[Outcome]:
    try:
        with torch.no_grad():
            error = _largest_error(bench)
    except Inapplicable as cause:
        return [(part, "skipped", str(cause)) for part in TOLERANCES]
    except Raised as cause:
        return [(part, "broken", str(cause)) for part in TOLERANCES]
    if math.isinf(error):
        return [(part, "broken", "an output holds a NaN, or an infinity that the other lacks") for part in TOLERANCES]
    ratios = {part: error / float(part) for part in TOLERANCES}
    return [
        (part, "pass" if ratio <= 1 else "fail", f"the largest error is {ratio:.3g} times the tolerance")
        for part, ratio in ratios.items()
    ]


def _largest_error(bench: Bench) -> float:
    with bench.reference():
        arguments = bench.placed(bench.arguments(_SEED))
        reference = bench.construct(bench.task["Model"], arguments, _SEED)
    with bench.candidate():
        candidate = bench.construct(bench.build, arguments, _SEED)
    largest = 0.0
    for seed in torch.randint(2**32 - 1, (_TRIALS,), generator=torch.Generator().manual_seed(_SEED), device="cpu"):
        largest = max(largest, _trial(bench, reference, candidate, int(seed)))
        if largest > max(map(float, TOLERANCES)):
            break
    return largest


def _trial(bench: Bench, reference: Any, candidate: Any, seed: int) -> float:
    """As in the original, both models get the same tensors, and nothing is reseeded between them."""
    with bench.reference():
        inputs = bench.inputs(seed)
        expected = list(named_outputs(reference(*inputs)).values())
    if not expected:
        raise Inapplicable("the reference returns no tensor")
    with bench.candidate():
        got = list(named_outputs(candidate(*inputs)).values())
    del inputs
    if (theirs := list(map(_kind, got))) != (wanted := list(map(_kind, expected))):
        raise Raised(f"returns {', '.join(theirs) or 'no tensor'}, not {', '.join(wanted)}")
    return max(map(least_tolerance, expected, got))


def _kind(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)} on {tensor.device.type}"


def least_tolerance(expected: torch.Tensor, got: torch.Tensor) -> float:
    """The least t for which `allclose(expected, got, atol=t, rtol=t)` holds; infinite if none does."""
    wide = got.dtype if got.is_complex() else torch.float64
    wide = torch.float32 if got.is_floating_point() and got.element_size() <= 4 else wide
    largest = 0.0
    for first, second in pieces(expected, got):
        first, second = first.to(wide), second.to(wide)
        error = float((first - second).abs().div_(second.abs().add_(1)).masked_fill_(first == second, 0).max())
        largest = max(largest, math.inf if math.isnan(error) else error)
    return largest
