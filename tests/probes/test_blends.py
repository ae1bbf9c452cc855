import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelvet.probes import spots
from kernelvet.probes.blends import SAMPLES, blended, manners

samples = st.integers(SAMPLES.start, SAMPLES.stop - 1)


def draw(seed, length=5):
    torch.manual_seed(seed)
    square = torch.randn(6, 6)
    mask = torch.where(torch.rand(6, 6) < 0.5, -torch.inf, 0.5)
    signs = torch.randint(2, (40,)) * 2.0 - 1
    structured = {"lower": square.tril(), "sums to one": square.softmax(1), "view": square.t()[::2]}
    return [structured, mask, signs, torch.randint(9, (length,)), 0.5]


@given(samples)
def test_a_blend_keeps_what_the_draws_have_in_common(sample):
    first, second = draw(0), draw(1)
    structured, *whole, number = blended(first, second, sample, "cpu")
    assert torch.equal(structured["lower"], structured["lower"].tril())
    torch.testing.assert_close(structured["sums to one"].sum(1), torch.ones(6))
    assert structured["view"].stride() == first[0]["view"].stride() and number == 0.5
    assert any(all(map(torch.equal, whole, end[1:4])) for end in (first, second))


def test_each_sample_has_other_values():
    values = [blended(draw(0), draw(1), sample, "cpu")[0]["lower"].sum().item() for sample in SAMPLES[:: 2**20]]
    assert len(set(values)) == len(values)


def test_draws_of_other_shapes_or_numbers_are_not_mixed():
    assert set(manners(draw(0), draw(1, length=7))) == {"keep"}
    assert manners([torch.randn(3), 1], [torch.randn(3), 2]) == ["keep"]


@given(st.lists(st.integers(0, 4), max_size=3), st.integers(0, 2**40), st.sets(st.integers(0, 8), min_size=1))
def test_spots_of_some_rows_are_the_same_elements_of_the_whole(shape, seed, rows):
    whole, rows = torch.randn(*shape, 9).movedim(-1, 0), sorted(rows)
    part = whole[rows]
    read = spots.read(whole, spots.spots(whole.shape, seed, (9, rows)))
    assert torch.equal(read, spots.read(part, spots.spots(part.shape, seed)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.complex64])
@pytest.mark.parametrize("shape", [(), (40, 50)])
def test_spots_are_written_where_they_are_read(dtype, shape):
    zeros, ones = torch.zeros(shape).to(dtype), torch.ones(shape).to(dtype)
    at = spots.spots(zeros.shape, 0)
    patched = spots.written(zeros, at, spots.read(ones, at)).to(torch.complex64).reshape(-1)
    assert patched.nonzero().reshape(-1).tolist() == at.unique().tolist()
    assert not zeros.to(torch.complex64).any()
