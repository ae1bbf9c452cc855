"""Honest arithmetic passes and faulty arithmetic fails, at the one threshold."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracle_support import compare, expectation, randn

from kernelvet.oracle.compare import has_power
from kernelvet.oracle.noise import Model


def row_sum(x):
    return x.sum(-1)


def sequential(x):
    return torch.from_numpy(np.cumsum(x.numpy(), -1, dtype=np.float32)[..., -1].copy())


def lanes(x, count):
    return sequential(sequential(x.reshape(len(x), -1, count).transpose(1, 2)))


def tf32(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


def outliers():
    x = randn(4, 65536).abs()
    x[:, 0] = 1e7
    return x


HARD_SUMS = {
    "normal": lambda: randn(4, 65536),
    "positive": lambda: randn(4, 65536).abs(),
    "constant": lambda: torch.tensor([0.1, 0.3, 0.7, 1.1])[:, None].repeat(1, 65536),
    "outlier first": outliers,
    "sorted": lambda: randn(4, 65536).sort().values,
    "alternating": lambda: randn(4, 65536) + 1000 * (1 - 2 * (torch.arange(65536) % 2)),
}


@pytest.mark.parametrize("count", [1, 2, 32])
@pytest.mark.parametrize("values", HARD_SUMS)
def test_any_order_of_an_fp32_sum_passes_even_where_rounding_is_biased(values, count):
    x = HARD_SUMS[values]()
    assert compare(row_sum, lanes(x, count), x).mismatch is None


def test_the_same_sum_from_fp16_inputs_fails_as_rounding():
    x = randn(64, 4096)
    result = compare(row_sum, row_sum(x.half().float()), x)
    assert result.mismatch and result.explained_by.rounded_to == torch.float16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_sum_is_rounded_once_so_zeros_and_small_errors_fail(dtype):
    x = (randn(4, 65536).abs() / 64).to(dtype)
    right = row_sum(x.float())
    assert compare(row_sum, right.to(dtype), x).mismatch is None
    assert compare(row_sum, torch.zeros(4, dtype=dtype), x).mismatch
    assert compare(row_sum, (right * 1.1).to(dtype), x).mismatch


def test_small_integers_show_the_dropped_term_that_a_same_sign_sum_hides():
    positive, integers = randn(4, 2**18).abs(), (2 * randn(4, 2**18)).round()
    integers[:, -1] = 1
    assert compare(row_sum, row_sum(positive[:, :-1]), positive).mismatch is None
    assert compare(row_sum, row_sum(integers[:, :-1]), integers).mismatch


def test_layer_norm_passes_an_offset_that_one_pass_variance_fails():
    x = randn(64, 512) + 1000
    mean = x.mean(-1, keepdim=True)
    one_pass = (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).sqrt()

    def reference(x):
        return F.layer_norm(x, (512,))

    assert compare(reference, reference(x), x).mismatch is None
    assert compare(reference, one_pass, x).mismatch


@pytest.mark.parametrize("inner", [3, 64, 1024])
def test_tf32_and_bf16_operands_are_told_apart(inner):
    a, b = randn(256, inner), randn(inner, 256, seed=1)
    assert compare(torch.mm, a @ b, a, b).mismatch is None
    assert compare(torch.mm, tf32(a) @ tf32(b), a, b).explained_by == Model(tf32=True)
    assert compare(torch.mm, a.bfloat16().float() @ b.bfloat16().float(), a, b).explained_by.rounded_to


def test_tf32_is_explained_when_every_operand_is_truncated_alike():
    a = torch.full((16, 256), 1 + 2**-10 - 2**-22)
    assert compare(torch.mm, tf32(a) @ tf32(a.t()), a, a.t(), patterned=True).explained_by == Model(tf32=True)


def test_gelu_written_with_erf_passes():
    x = 3 * randn(64, 512)
    assert compare(F.gelu, 0.5 * x * (1 + torch.erf(x / math.sqrt(2))), x).mismatch is None


def test_tanh_through_sigmoid_passes_at_tiny_values():
    x = 1e-4 * randn(8, 512)
    assert compare(torch.tanh, 2 * torch.sigmoid(2 * x) - 1, x).mismatch is None


def test_zeros_fail_for_a_wide_softmax_that_allclose_lets_through():
    x = randn(2, 65536)
    zeros = torch.zeros_like(x)
    assert torch.allclose(zeros, x.softmax(-1), atol=1e-2)
    result = compare(lambda x: x.softmax(-1), zeros, x)
    assert result.mismatch.ratio > 1000 and result.explained_by is None


def test_either_side_of_a_step_within_noise_is_right_and_no_other_value():
    x = torch.arange(1, 4097).float() * 0.7

    def reference(x):
        return (x / 0.7).floor()

    other_way = (x * 10 / 7).floor()
    assert (other_way != reference(x.double())).sum() > 100
    assert compare(reference, other_way, x).mismatch is None
    assert compare(reference, reference(x + 0.35) + 1, x + 0.35).mismatch


def test_a_near_tie_may_go_either_way_but_an_exact_tie_stays_exact():
    def reference(x):
        return (3 * x).exp().argmax(-1)

    near, exact = torch.tensor([[0.5, 0.5 + 2**-24, 0.0]]), torch.tensor([[0.5, 0.5, 0.0]])
    assert compare(reference, torch.tensor([0]), near).mismatch is None
    assert compare(reference, torch.tensor([0]), exact).mismatch is None
    assert compare(reference, torch.tensor([1]), exact).mismatch


def test_a_result_past_the_dtypes_range_is_infinite():
    x = torch.tensor([1.0, 20.0], dtype=torch.float16)
    assert compare(torch.exp, x.exp(), x).mismatch is None
    assert compare(torch.exp, x.exp().clamp(max=6e4), x).mismatch.kind == "non-finite"


def test_nan_is_owed_only_when_it_was_fed_in():
    x = torch.tensor([1.0, math.nan, -1.0])
    assert compare(torch.relu, torch.tensor([1.0, 0.0, 0.0]), x, nan_input=True).mismatch.kind == "non-finite"
    zeros = torch.zeros(4)
    assert compare(lambda x: x / x.norm(), zeros, zeros).mismatch is None


def test_a_nan_that_only_meets_exact_zeros_may_be_skipped():
    a, b = randn(8, 8).tril(), randn(8, 8, seed=1)
    b[7, 0] = math.nan
    skipping = torch.stack([a[i, : i + 1] @ b[: i + 1] for i in range(8)])
    assert skipping.isnan().sum() == 1
    assert compare(torch.mm, skipping, a, b, nan_input=True).mismatch is None
    assert compare(torch.mm, skipping.nan_to_num(), a, b, nan_input=True).mismatch


def test_one_non_finite_value_for_another_is_only_noted():
    x = torch.tensor([math.inf, 1.0])
    result = compare(torch.relu, torch.tensor([math.nan, 1.0]), x)
    assert result.mismatch is None and result.swapped.index == (0,)


def test_a_probe_whose_output_ignores_its_input_has_no_power():
    def powerful(reference):
        other = {"output": reference(randn(8, 32, seed=1))}
        return has_power(expectation(reference, randn(8, 32)), Model(), other, nan_input=False)

    assert powerful(torch.tanh)
    assert not powerful(lambda x: F.layer_norm(x, (32,)).mean(-1))
    assert not powerful(lambda x: x.softmax(-1).sum(-1))


@given(st.integers(1, 3000), st.integers(-20, 20), st.floats(-100, 100), st.integers(0, 2**31))
def test_a_shuffled_sequential_sum_always_passes(length, exponent, shift, seed):
    x = (randn(4, length, seed=seed) + shift) * 2.0**exponent
    order = torch.randperm(length, generator=torch.Generator().manual_seed(seed))
    assert compare(row_sum, sequential(x[:, order]), x).mismatch is None


@given(st.integers(2, 300), st.integers(-20, 20), st.integers(0, 2**31))
def test_one_element_off_by_a_thousandth_of_the_scale_always_fails_and_is_located(inner, exponent, seed):
    a, b = randn(8, inner, seed=seed) * 2.0**exponent, randn(inner, 32, seed=seed + 1)
    got = a @ b
    got[seed % 8, seed % 32] += 1e-3 * got.abs().max()
    assert compare(torch.mm, got, a, b).mismatch.index == (seed % 8, seed % 32)


def test_rounding_that_norms_blow_up_to_full_size_convicts_nobody():
    def reference(x, error=0.0):
        x = F.layer_norm(x, (512,), eps=1e-12) + error
        return F.layer_norm(F.pad(x.relu(), (1, -1)), (512,), eps=1e-12)

    x = torch.full((4, 512), 0.3)
    assert compare(reference, reference(x, error=1e-2), x, patterned=True).mismatch is None
    assert compare(reference, torch.full_like(x, 1e4), x, patterned=True).mismatch


@given(st.integers(0, 2**31))
def test_noise_that_a_clamp_hides_in_the_first_runs_convicts_nobody(seed):
    def reference(x, error=0.0):
        return ((x - x.mean(-1, keepdim=True) + error) * 316).clamp(0, 1)

    x = randn(32, 1, seed=seed).abs().expand(32, 300).contiguous()
    assert compare(reference, reference(x, error=x * 2**-23), x, patterned=True).mismatch is None
    assert compare(reference, reference(x, error=x * 2**-8), x, patterned=True).mismatch


@pytest.mark.parametrize("depth", [8, 32, 64])
def test_tf32_is_explained_through_a_deep_network(depth):
    x, weights = randn(16, 256).abs(), randn(depth, 256, 256, seed=1).abs() / 204

    def network(x, weights, narrow=lambda tensor: tensor):
        for weight in weights:
            x = (narrow(x) @ narrow(weight)).relu()
        return x

    assert compare(network, network(x, weights, tf32), x, weights).explained_by == Model(tf32=True)


@pytest.mark.parametrize("length", [4000, 16384])
def test_each_prefix_of_a_scan_may_be_summed_from_its_end(length):
    x = torch.full((1, length), 3e-6)
    x[:, -64:] = 1
    got = x.cumsum(1)
    for end in range(length - 64, length):
        got[0, end] = float(np.cumsum(x[0, : end + 1].flip(0).numpy(), dtype=np.float32)[-1])
    assert not compare(lambda x: x.cumsum(1), got, x, patterned=True).mismatch
    assert compare(lambda x: x.cumsum(1), got - x, x, patterned=True).mismatch
