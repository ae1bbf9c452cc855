"""Rates, with 95% intervals that allow for kernels of one problem being alike.

The interval is Wilson's, for the number of independent kernels that would give the variance seen between problems.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypedDict

_Z = 1.959964


class Rate(TypedDict):
    count: int
    total: int
    problems: int
    rate: float | None  # None, as are the interval's ends, where the total is 0
    low: float | None
    high: float | None


def rate(observations: Iterable[tuple[Hashable, bool]]) -> Rate:
    """An observation is one kernel's problem, and whether the kernel counts."""
    seen = Counter(observations)
    problems = dict.fromkeys(problem for problem, _ in seen)
    clusters = Counter((seen[problem, True], seen[problem, True] + seen[problem, False]) for problem in problems)
    count = sum(hits * times for (hits, _), times in clusters.items())
    total = seen.total()
    if not total:
        return Rate(count=0, total=0, problems=0, rate=None, low=None, high=None)
    low, high = wilson(count / total, total / _design_effect(clusters, count, total))
    share, low, high = (round(number, 8) for number in (count / total, low, high))
    return Rate(count=count, total=total, problems=len(problems), rate=share, low=low, high=high)


def _design_effect(clusters: Counter[tuple[int, int]], count: int, total: int) -> float:
    """How many kernels are worth one independent one. `clusters` counts the problems of each (hits, size)."""
    worst = sum(size**2 * times for (_, size), times in clusters.items()) / total  # A problem's kernels all agree.
    problems, share = clusters.total(), count / total
    if problems == 1 or count in (0, total):
        return worst
    left_out = sum(((count - hits) / (total - size) - share) ** 2 * times for (hits, size), times in clusters.items())
    jackknife = left_out * (problems - 1) / problems
    measured = min(max(jackknife * total / (share * (1 - share)), 1.0), worst)
    # Few problems show the rarer outcome, so the variance is ill known: the worst case weighs as much as one of them.
    with_hits = sum(times for (hits, _), times in clusters.items() if hits)
    with_misses = sum(times for (hits, size), times in clusters.items() if hits < size)
    evidence = min(with_hits, with_misses) - 1
    return (measured * evidence + worst) / (evidence + 1)


def wilson(share: float, size: float) -> tuple[float, float]:
    """The 95% interval of a share of `size` independent observations."""
    pull = _Z**2 / size
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, centre - half), min(1.0, centre + half)
