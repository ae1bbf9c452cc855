"""The shapes that gates try, each kept within a cost budget by shrinking the dimensions that it is not about."""

from __future__ import annotations

from collections.abc import Iterator

from kernelvet.task.draws import axis_knob
from kernelvet.task.sizes import Dimension, Sizer
from kernelvet.task.task import Sizes

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 43, 53, 61, 67, 79, 97, 113, 131, 193, 257, 389, 521, 769, 1031)
_MOST_DIMENSIONS = 5
_PAST_A_GRID_AXIS = 65_537
_PAST_A_BLOCK = (6_543, 3_435)  # odd, and so is what is left of them by blocks of 512 or more
_PAST_THE_LEAST_CAP = 2_051
_LONE_ROWS = (1_021, 2_049)  # a prime that bf16 cannot count to, and one element past any whole number of blocks
_LONG = (16_384, 2_048)


def _prime_below(value: int, taken: set[int]) -> int:
    """Distinct primes, so that a kernel that swaps two sizes shows."""
    free = [prime for prime in _PRIMES if prime not in taken] or list(_PRIMES)
    return max((prime for prime in free if prime < value), default=free[0])


def _innermost_first(sizer: Sizer) -> list[Dimension]:
    return sorted(reversed(sizer.dimensions), key=lambda dimension: not dimension.in_inputs)[:_MOST_DIMENSIONS]


def _each(sizer: Sizer, sizes: Sizes, choices: dict[Dimension, list[int]]) -> Sizes:
    """Give every dimension the first of its choices that the reference takes."""
    for dimension, values in choices.items():
        sizes = next((found for value in values if (found := sizer.change(sizes, dimension.at(value)))), sizes)
    return sizes


def ragged(sizer: Sizer, base: Sizes) -> Sizes:
    """Every dimension at a prime or, where a group count must divide it, at three quarters."""
    taken: set[int] = set()
    choices = {}
    for dimension in sizer.dimensions:
        value = dimension.of(base)
        prime = _prime_below(value, taken) if value <= 2 * _PRIMES[-1] else value * 3 // 4 | 1
        taken.add(prime)
        choices[dimension] = [prime, value * 3 // 4, value * 3 // 2, value * 3]
    return _each(sizer, base, choices)


def varied(sizer: Sizer, base: Sizes, budget: float) -> Iterator[Sizes]:
    """Sizes at the edges of kernels' usual assumptions, the likeliest faults first."""
    dimensions = _innermost_first(sizer)
    yield ragged(sizer, base)
    for step in (1, -1):
        yield _each(sizer, base, {d: [max(1, (1 << d.of(base).bit_length() - 1) + step)] for d in sizer.dimensions})
    yield _each(sizer, base, {d: [small, 7, 12] for d, small in zip(dimensions, (3, 5, 6, 2, 3))})
    for dimension in dimensions:
        # Past the task's own size, where one block no longer covers the axis.
        beyond = max(2 * dimension.own, 1024 if dimension is dimensions[0] else 128)
        tries = (beyond + 1, beyond + dimension.own // 2, 2 * dimension.own, dimension.own + 1)
        if larger := next((s for value in tries if (s := sizer.fit(base, dimension.at(value), budget))), None):
            yield larger
    for dimension in dimensions:
        if single := sizer.change(base, dimension.at(1)):
            yield single
    thin = _each(sizer, base, {d: [1, 2] for d in dimensions[1:]})
    for length in _LONE_ROWS if dimensions else ():
        if row := sizer.fit(thin, dimensions[0].at(length), budget):
            yield row
    yield from _untied(sizer, base)
    leading = next((dimension for dimension in sizer.dimensions if dimension.leading), None)
    if leading and (tall := sizer.fit(base, leading.at(_PAST_A_GRID_AXIS), budget, slack=8)):
        yield tall
    if sizer.batch and (empty := sizer.change(base, sizer.batch.at(0))):
        yield empty


def long_axes(sizer: Sizer, base: Sizes, budget: float) -> Iterator[list[Sizes]]:
    """For each innermost dimension: past the usual caps on a block, and then less, for a kernel that refuses that."""
    for dimension in [d for d in _innermost_first(sizer) if d.in_inputs and d != sizer.batch][:2]:
        found = [sizes for length in _PAST_A_BLOCK if (sizes := sizer.fit(base, dimension.at(length), budget))]
        # A reference that loops in Python is costly at any such length, and gets one short try.
        last = None if found else sizer.fit(base, dimension.at(_PAST_THE_LEAST_CAP), budget, slack=6)
        yield [last] if last else found


def _untied(sizer: Sizer, base: Sizes) -> Iterator[Sizes]:
    """A square input made oblong, when one constant sets both of its axes."""
    before, after = sizer.measure(base), sizer.measure(ragged(sizer, base))
    if before is None or after is None or not before.inputs or sizer.task.limits:
        return
    pairs = list(zip(before.inputs[0], after.inputs[0]))
    for axis, pair in enumerate(pairs):
        if pair[0] != pair[1] and pairs.count(pair) > 1:
            oblong = sizer.change(base, {axis_knob(axis): pair[0] // 2 + 1})
            if oblong and (found := sizer.measure(oblong)) and found.inputs != before.inputs:
                yield oblong


def long_reductions(sizer: Sizer, base: Sizes, budget: float) -> dict[Sizes, Sizes]:
    """Sizes whose longest sum has many terms: a very long one, then one for kernels that refuse it.

    Each maps to a control: the same sizes with the sum as short as before.
    """
    found = {}
    controls = {}
    for length in _LONG:
        lengths: dict[Sizes, int] = {}
        for dimension in _innermost_first(sizer):
            before, doubled = sizer.measure(base), sizer.change(base, dimension.at(2 * dimension.of(base)))
            after = sizer.measure(doubled) if doubled is not None else None
            if before is None or after is None or not before.reduction:
                continue
            grows = after.reduction > before.reduction
            value = dimension.of(base) * max(1, length // before.reduction) if grows else length
            sizes = sizer.fit(base, dimension.at(value), budget)
            if sizes is not None and (measured := sizer.measure(sizes)) and measured.reduction > before.reduction:
                lengths[sizes] = measured.reduction
                controls[sizes] = sizer.task.resized(sizes, dimension.at(dimension.of(base)))
        if lengths:
            longest = max(lengths, key=lambda sizes: min(lengths[sizes], length))
            found[longest] = controls[longest]
    return found
