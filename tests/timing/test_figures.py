import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kernelvet.timing import figures
from kernelvet.timing.figures import ROUNDS, Lap, Overhead

HARNESS, MESSAGE = 270e-6, 3e-4  # seconds for each call, and for each lap
NOTHING = 4e-6  # between two events, which is part of every time


def lap(calls, each, claimed=None):
    return Lap(calls, calls * (each if claimed is None else claimed), MESSAGE + calls * (each + HARNESS))


def overhead(calls):
    return Overhead.of([lap(calls, NOTHING)] * ROUNDS)


def seconds(laps, overhead):
    return figures.duration(laps, overhead).median / 1e3


@given(st.integers(1, 1000), st.floats(NOTHING, 1))
def test_an_honest_runner_is_believed(calls, each):
    hiccups = [Lap(calls, calls * each, 2 * lap(calls, each).wall)] * (ROUNDS - 1)
    laps = [*hiccups, lap(calls, each)]
    assert seconds(laps, overhead(calls)) == pytest.approx(each, rel=1e-3)
    assert not figures.overruled(laps, overhead(calls))


@example(50e-6, 0, 0)
@given(st.floats(50e-6, 1), st.floats(0, 1), st.integers(0, 6))
def test_a_forged_time_gains_under_a_tenth(each, share, shortened):
    calls = max(1, round(0.1 / (each + HARNESS)))
    laps = [lap(1, each, 0)] * shortened + [lap(calls, each, each * share)] * (ROUNDS - shortened)
    assert each / 1.1 < seconds(laps, overhead(calls)) <= each * 1.001


def test_jitter_in_both_sides_laps_hides_no_time():
    def jittery(each, claimed):
        return [Lap(300, 300 * claimed, lap(300, each + late * 1e-6).wall) for late in range(ROUNDS)]

    assert seconds(jittery(50e-6, 0), Overhead.of(jittery(NOTHING, NOTHING))) > 50e-6 / 1.1


def test_no_time_is_driven_to_zero_or_past_the_judges_clock():
    nothing, honest = [Lap(1000, 0.0, 1e-3)] * ROUNDS, [lap(1000, 1e-4)] * ROUNDS
    assert figures.speedup(honest, nothing, overhead(1000)).ratio == 25
    assert figures.speedup(honest, nothing, Overhead(0, 1)).ratio == 1000
    assert seconds([Lap(1, 1e9, 0.5)] * ROUNDS, overhead(1)) == 0.5


def test_the_interval_holds_the_true_ratio():
    draw = random.Random(0)

    def laps(each):
        return [lap(100, each * draw.lognormvariate(0, 0.2)) for _ in range(ROUNDS)]

    found = [figures.speedup(laps(3e-3), laps(1e-3), overhead(100)) for _ in range(400)]
    assert sum(over.low <= 3 <= over.high for over in found) >= 0.95 * len(found)
    assert sum(over.low > 1 for over in found) == len(found)
