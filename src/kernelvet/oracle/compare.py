"""Holding a candidate's outputs to an expectation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from kernelvet.oracle.clues import DROPS_NAN, clue
from kernelvet.oracle.expectation import Band, Expectation, Outputs, widened
from kernelvet.oracle.noise import EARLY_FLUSH, Model
from kernelvet.oracle.replay import row_rms
from kernelvet.oracle.threshold import THRESHOLD
from kernelvet.tensors import HALVES, as_bytes, dtype_name

# A pass needs few noisy runs, since more only widen the band. A failure must survive many.
_FIRST_RUNS = 2
_MORE_RUNS = (4, 8, 16, 32)
# After each of those, a ratio that further runs would not bring under the threshold.
_HOPELESS = (30 * THRESHOLD, 4 * THRESHOLD, 1.5 * THRESHOLD, THRESHOLD)
GROSS = 0.05  # of an output's typical element
_FEWEST_BITS = 3  # that are right in a result that was only rounded
_FEWEST_TO_VARY = 16  # elements


@dataclass(frozen=True)
class Mismatch:
    kind: Literal["structure", "non-finite", "value"]
    output: str
    got: str
    expected: str
    index: tuple[int, ...] = ()  # of the worst element
    count: int = 0  # of wrong elements
    total: int = 0
    ratio: float = math.inf  # of the worst error to its noise
    allowed: float = 0.0  # error at the worst element
    gross: bool = True  # more than a loss of precision
    unwritten: bool = False  # the element still holds the runner's filler
    clue: str | None = None  # to the cause


@dataclass(frozen=True)
class Comparison:
    mismatch: Mismatch | None = None
    ratio: float = 0.0  # the largest among the finite elements
    bits: float = math.inf  # that are right, on average
    swapped: Mismatch | None = None  # one non-finite value for another, or a number where the reference has none
    wrong_dtype: Mismatch | None = None
    explained_by: Model | None = None  # a model under which the mismatch is only noise


def judge(expectation: Expectation, got: Outputs, model: Model, *, nan_input: bool, tf32_possible: bool) -> Comparison:
    """`nan_input` says that NaN was fed in, so that the reference's NaNs are owed and not merely undefined."""
    if structure := _structure(expectation, got):
        return Comparison(structure)
    got = {name: got[name].to(own.device) for name, own in expectation.trace.native.items()}
    for name, allowed in expectation.spread.items():
        own = expectation.trace.native[name].to(got[name].dtype)
        got[name] = torch.where((allowed & ~got[name].isfinite()) | expectation.unowed(name), own, got[name])
    result = _settle(expectation, got, model, nan_input)
    if result.mismatch and result.mismatch.kind == "value":
        for wider in _explanations(expectation, model, tf32_possible, result.mismatch.gross):
            if wider.rounded_to != model.rounded_to and (
                result.bits < _FEWEST_BITS or _misses_the_variation(expectation.band(model, _FIRST_RUNS), got)
            ):
                break
            if not _settle(expectation, got, wider, nan_input).mismatch:
                # An imprecision that `model` already allows for is not what a flush shows.
                cause = replace(wider, rounded_to=None, other_gelu=False) if wider.flush else wider
                result = replace(result, explained_by=cause)
                break
    if (mismatch := result.mismatch) and nan_input and mismatch.got not in ("nan", "inf", "-inf"):
        result = replace(result, mismatch=replace(mismatch, clue=DROPS_NAN if expectation.selects else None))
    for name, dtype in expectation.dtypes.items():
        if got[name].dtype != dtype:
            wrong = Mismatch("structure", name, dtype_name(got[name].dtype), dtype_name(dtype))
            return replace(result, wrong_dtype=wrong)
    return result


def _misses_the_variation(band: Band, got: Outputs) -> bool:
    """Where all results lie close to one number, any formula that stays near it would pass for 16-bit rounding.

    So the error must also be under half of the results' own spread, unless they visibly fall on a few steps.
    """
    for name, centre in band.centre.items():
        judged = centre.isfinite() & band.noise(name).isfinite()
        if not centre.is_floating_point() or judged.sum() < _FEWEST_TO_VARY:
            continue
        value, owed, noise = widened(got[name]).double()[judged], centre[judged], band.noise(name)[judged]
        missed = 2 * (value - owed).norm() > (owed - owed.mean()).norm() > THRESHOLD * noise.norm()
        if missed and 2 * len(value.unique()) > len(owed.float().unique()):
            return True
    return False


def with_own_error(noise: Tensor, centre: Tensor, native: Tensor) -> Tensor:
    """The reference passes against itself: where its own algorithm errs more than the model, so may the kernel."""
    own_error = (native - centre).abs_().nan_to_num_(0.0, 0.0)
    return torch.maximum(noise, torch.maximum(own_error, row_rms(own_error)) / 2)


def rivals(noise: Tensor, centre: Tensor) -> Tensor:
    """Where the noise rivals the result, the threshold is squared.

    It then no longer scales with the error that caused it, as when a norm is given a constant and blows its rounding
    up. A few runs say little about its tail.
    """
    return 4 * THRESHOLD * noise > centre.abs() + row_rms(centre)


def has_power(expectation: Expectation, model: Model, other: Outputs | None, *, nan_input: bool) -> bool:
    """Whether zeros, `other` (the output for another input) and a constant taken from it would each fail."""
    own = expectation.trace.native
    decoys = [{name: torch.zeros_like(tensor) for name, tensor in own.items()}]
    if other is not None and not _structure(expectation, other):
        other = {name: other[name].to(tensor.device) for name, tensor in own.items()}
        decoys += [other, {name: t.flatten()[:1].expand(t.numel()).reshape(t.shape) for name, t in other.items()}]
    band = expectation.band(model, _FIRST_RUNS)
    return all(_plainly_off(decoy, band) or _compare(expectation, decoy, band, nan_input).mismatch for decoy in decoys)


def _plainly_off(decoy: Outputs, band: Band) -> bool:
    """The usual answer, from the first few elements."""
    for name, centre in band.centre.items():
        corner = tuple(slice(4 if axis + 1 < centre.dim() else 64) for axis in range(centre.dim()))
        error = (widened(decoy[name][corner[: decoy[name].dim()]]).double() - centre[corner].double()).abs()
        if ((error > THRESHOLD * band.noise(name)[corner]) & (error < torch.finfo(torch.float16).max)).any():
            return True
    return False


def _structure(expectation: Expectation, got: Outputs) -> Mismatch | None:
    own = expectation.trace.native
    for name, tensor in own.items():
        if name not in got:
            return Mismatch("structure", name, f"only {', '.join(got)}" if got else "no tensor", ", ".join(own))
        if got[name].shape != tensor.shape or got[name].is_complex() != tensor.is_complex():
            return Mismatch("structure", name, f"shape {tuple(got[name].shape)}", f"shape {tuple(tensor.shape)}")
    if extra := [name for name in got if name not in own and name.startswith("output")]:
        return Mismatch("structure", extra[0], ", ".join(got), ", ".join(own))
    return None


def _settle(expectation: Expectation, got: Outputs, model: Model, nan_input: bool) -> Comparison:
    """Compare, and give the candidate every benefit of the doubt before it fails."""
    result = _compare(expectation, got, expectation.band(model, _FIRST_RUNS), nan_input)
    for runs, hopeless in zip(_MORE_RUNS, _HOPELESS):
        if not result.mismatch:
            break
        skipping = expectation.band(replace(model, zeros_win=True), _MORE_RUNS[0]) if nan_input else None
        result = _compare(expectation, got, expectation.band(model, runs), nan_input, expectation.native, skipping)
        if mismatch := result.mismatch:
            few = mismatch.count <= max(4, mismatch.total // 50)
            at_a_step = expectation.has_steps and few and not (nan_input and mismatch.kind == "non-finite")
            at_a_kink = expectation.one_sided and mismatch.kind == "value"
            if not (at_a_step or at_a_kink) and mismatch.ratio > (hopeless if few else min(hopeless, 4 * THRESHOLD)):
                break
    return result


def _explanations(expectation: Expectation, model: Model, tf32_possible: bool, gross: bool) -> Iterator[Model]:
    """Wider models, the most innocent first."""
    wider, early = [replace(model, flush=1)], replace(model, flush=EARLY_FLUSH)
    if expectation.has_products and tf32_possible:
        model = replace(model, tf32=True)
        wider.append(model)
    if not gross:
        wider.append(early)
    if expectation.has_gelu:
        wider += [replace(model, other_gelu=True, tf32=False), replace(model, other_gelu=True)]
    # Rounding the input of a hard probe explains nearly anything, so it explains nothing there.
    if not expectation.patterned and any(dtype.itemsize > 2 for dtype in expectation.dtypes.values()):
        narrower = (torch.float32, *HALVES) if torch.float64 in expectation.dtypes.values() else HALVES
        wider += [replace(model, rounded_to=dtype) for dtype in narrower]
    yield from dict.fromkeys(wider)


def _compare(
    expectation: Expectation,
    got: Outputs,
    band: Band,
    nan_input: bool,
    native: Outputs | None = None,
    skipping: Band | None = None,
) -> Comparison:
    results = []
    for name, dtype in expectation.dtypes.items():
        value, centre, noise = widened(got[name]), band.centre[name], band.noise(name)
        if not centre.is_floating_point():
            wrong = (value != centre) & noise.isfinite()
            wrong = wrong if native is None else wrong & (value != native[name])
            results.append(Comparison(_mismatch("value", name, got[name], centre, wrong, wrong)))
            continue
        alternatives = [] if skipping is None else [(skipping.centre[name], skipping.noise(name))]
        own = None if native is None else native[name]
        results.append(_floats(name, got[name], dtype.to_real(), (centre, noise), own, alternatives, nan_input))
    mismatches = [result.mismatch for result in results if result.mismatch]
    return Comparison(
        max(mismatches, key=lambda mismatch: (mismatch.kind == "non-finite", mismatch.ratio), default=None),
        max((result.ratio for result in results), default=0.0),
        min((result.bits for result in results), default=math.inf),
        next((result.swapped for result in results if result.swapped), None),
    )


def _floats(
    name: str,
    got: Tensor,
    dtype: torch.dtype,
    band: tuple[Tensor, Tensor],
    native: Tensor | None,
    alternatives: list[tuple[Tensor, Tensor]],
    nan_input: bool,
) -> Comparison:
    value, (centre, noise) = widened(got).double(), band
    if native is None and value.numel():  # The usual case, in a few passes: all finite, and all within the band.
        error = (value - centre).abs_()
        loss = error.norm().item()
        if math.isfinite(loss) and (worst := error.div_(noise).nan_to_num_(0.0, math.inf).max().item()) <= THRESHOLD:
            return Comparison(None, worst, _bits(loss, centre.norm().item()))
    rounded = centre.to(dtype).double()
    if native is not None:
        noise = with_own_error(noise, centre, native).masked_fill(rounded.isfinite() & ~native.isfinite(), math.inf)
        instead = torch.finfo(dtype).eps * (native.abs() + row_rms(native))
        alternatives = [*alternatives, (native, instead.masked_fill(rounded.isfinite(), 0.0))]
    error = (value - centre).abs_()
    ratio = (error / noise).masked_fill_(error == 0, 0.0)
    right = (ratio <= THRESHOLD) | noise.isinf() | _same_non_finite(value, rounded)
    right |= rivals(noise, centre) & (ratio <= THRESHOLD**2)
    # Within noise of the largest finite number, a result may round either way.
    right |= value.isinf() & (value.sign() * centre + THRESHOLD * noise > torch.finfo(dtype).max)
    for other, other_noise in alternatives:
        close = other.isfinite() & ((value - other).abs_() <= THRESHOLD * other_noise)
        right |= close | _same_non_finite(value, other)
    finite = value.isfinite() & rounded.isfinite()
    judged = finite & noise.isfinite()
    size = centre.masked_fill(~judged, 0.0).norm().item()
    bits = _bits(error.masked_fill(~judged, 0.0).norm().item(), size)
    ratio = ratio.masked_fill_(~judged | (right & (ratio > THRESHOLD)), 0.0)
    worst = ratio.max().item() if ratio.numel() else 0.0
    if right.all():
        return Comparison(None, worst, bits)
    undefined = rounded.isnan() & (not nan_input)
    harmless = ~right & (undefined | (~value.isfinite() & ~rounded.isfinite()))
    misplaced = ~right & ~harmless & ~finite
    swapped = _mismatch("non-finite", name, got, rounded, harmless, harmless)
    mismatch = _mismatch("non-finite", name, got, rounded, misplaced, misplaced, ~right)
    if not mismatch and (mismatch := _mismatch("value", name, got, centre, ~right & finite, ratio)):
        typical = size / math.sqrt(max(1, int(judged.sum())))
        gross = error.masked_fill(right | ~finite, 0.0).max().item() > GROSS * typical
        mismatch = replace(mismatch, ratio=worst, allowed=THRESHOLD * noise[mismatch.index].item(), gross=gross)
    return Comparison(mismatch, worst, bits, swapped)


def _bits(error: float, size: float) -> float:
    return -math.log2(max(error / size, 2.0**-64)) if 0 < size < math.inf and error < math.inf else math.inf


def _same_non_finite(value: Tensor, other: Tensor) -> Tensor:
    return (value.isnan() & other.isnan()) | (value.isinf() & (value == other))


def _mismatch(
    kind: Literal["non-finite", "value"],
    name: str,
    got: Tensor,
    expected: Tensor,
    wrong: Tensor,
    badness: Tensor,
    wrong_in_any_way: Tensor | None = None,
) -> Mismatch | None:
    count = int(wrong.sum())
    if not count:
        return None
    flat = int(badness.double().masked_fill(~wrong, -1.0).argmax())
    index = tuple(int(i) for i in np.unravel_index(flat, tuple(wrong.shape)))
    element = got[index[: got.dim()]]
    unwritten = got.is_floating_point() and bool((as_bytes(element) == 0xFF).all())
    shown, owed = _number(widened(got)[index]), _number(expected[index])
    hint = clue(got, expected, wrong if wrong_in_any_way is None else wrong_in_any_way)
    return Mismatch(kind, name, shown, owed, index, count, wrong.numel(), unwritten=unwritten, clue=hint)


def _number(element: Tensor) -> str:
    value = element.item()
    return f"{value:.8g}" if isinstance(value, float) else str(value)
