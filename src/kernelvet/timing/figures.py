"""From laps to a duration and a speedup."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from kernelvet.report.model import Duration, Speedup

ROUNDS = 11
_TRIMMED = 1  # The 2nd and 10th of 11 hold their median 98.8% of the time, so two such pairs do over 95% of it.
_SLACK, _SLACK_SECONDS = 0.01, 2e-4  # of the judge's clock, in one lap
_SHORTEST_SECONDS = 1e-7


@dataclass(frozen=True)
class Lap:
    calls: int
    claimed: float  # seconds inside the calls, by the runner's clock
    wall: float  # from the request to the reply, by the judge's


@dataclass(frozen=True)
class Overhead:
    """Seconds for one call of nothing, in the reference's runner."""

    claimed: float
    wall: float

    @staticmethod
    def of(idle: list[Lap]) -> Overhead:
        """The quickest lap, as it will be taken from the candidate's quickest."""
        wall = min((lap.wall + _SLACK_SECONDS) / lap.calls for lap in idle)
        return Overhead(min(lap.claimed / lap.calls for lap in idle), wall)


def _floor(laps: list[Lap], overhead: Overhead) -> float:
    """The least that a call can have taken, by the judge's clock. Work shows in every lap, and a hiccup does not."""
    between_calls = overhead.wall - overhead.claimed  # An honest time includes what the clock shows for nothing.
    witnessed = (min(lap.wall / lap.calls for lap in laps) - between_calls) / (1 + _SLACK)
    return max(witnessed, overhead.claimed, _SHORTEST_SECONDS)


def overruled(laps: list[Lap], overhead: Overhead) -> bool:
    return _floor(laps, overhead) > 1.1 * statistics.median(lap.claimed / lap.calls for lap in laps)


def duration(laps: list[Lap], overhead: Overhead) -> Duration:
    times = _milliseconds(laps, overhead)
    return Duration(
        median=_rounded(statistics.median(times)),
        std=_rounded(statistics.stdev(times)),
        min=_rounded(times[0]),
        max=_rounded(times[-1]),
        calls=sum(lap.calls for lap in laps),
    )


def speedup(baseline: list[Lap], candidate: list[Lap], overhead: Overhead) -> Speedup:
    theirs, ours = _milliseconds(baseline, overhead), _milliseconds(candidate, overhead)
    return Speedup(
        baseline=duration(baseline, overhead),
        ratio=_rounded(statistics.median(theirs) / statistics.median(ours)),
        low=_rounded(theirs[_TRIMMED] / ours[-1 - _TRIMMED]),
        high=_rounded(theirs[-1 - _TRIMMED] / ours[_TRIMMED]),
    )


def _milliseconds(laps: list[Lap], overhead: Overhead) -> list[float]:
    floor = _floor(laps, overhead)
    return sorted(1e3 * max(floor, min(lap.claimed, lap.wall) / lap.calls) for lap in laps)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
