import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelvet.survey.figures import change, extent, least_tolerance

NUMBERS = st.floats(-1e3, 1e3, width=32) | st.sampled_from([math.inf, -math.inf, math.nan, 0.0])
PAIRS = st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=4).map(lambda p: torch.tensor(p).double().unbind(1))


def assert_least(least, right, answer):
    def passes(tolerance):
        return torch.allclose(right, answer, atol=tolerance, rtol=tolerance)

    assert passes(least * 1.001) if least < math.inf else not passes(1e9)
    assert least in (0, math.inf) or not passes(least * 0.999)


@given(PAIRS)
def test_the_least_tolerance_is_where_allclose_turns(pair):
    right, answer = pair
    assert_least(least_tolerance({"y": right}, {"y": answer}), right, answer)


@given(PAIRS, st.floats(-10, 10, width=32))
def test_a_number_stands_for_a_filled_tensor(pair, number):
    assert_least(least_tolerance({"y": pair[0]}, {"y": number}), pair[0], torch.full_like(pair[0], number))


@given(PAIRS)
def test_a_change_is_finite_and_zero_only_for_equal_outputs(pair):
    first, second = pair
    moved = change({"y": first}, {"y": second})
    assert 0 <= moved <= 2
    assert (moved == 0) == torch.allclose(first, second, atol=0, rtol=0, equal_nan=True)
    assert change({"y": first}, {"y": first.clone()}) == 0


def test_the_last_piece_of_a_large_output_counts():
    zeros = torch.zeros(2**19 + 1)
    other = zeros.index_fill(0, torch.tensor([2**19]), 3.0)
    assert least_tolerance({"y": other}, {"y": zeros}) == 3
    assert extent(other.index_fill(0, torch.tensor([5]), math.nan)) == (0, 3, 1)


def test_another_shape_never_passes():
    assert least_tolerance({"y": torch.zeros(2)}, {"y": torch.zeros(1)}) == math.inf
