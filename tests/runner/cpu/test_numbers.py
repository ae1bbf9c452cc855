"""Arithmetic, rounding and casts give what an NVIDIA GPU gives."""

import math

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from triton.language.extra import libdevice

NAN, INF = math.nan, math.inf
seeded = settings(
    derandomize=True, deadline=None, max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@triton.jit(do_not_specialize=["n"])
def pointwise(a_ptr, b_ptr, out_ptr, n, OP: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    a, b = tl.load(a_ptr + i, mask=i < n), tl.load(b_ptr + i, mask=i < n)
    if OP == "cast":
        out = a
    elif OP == "truncate":
        out = a.to(out_ptr.dtype.element_ty, fp_downcast_rounding="rtz")
    elif OP == "bits":
        out = a.to(out_ptr.dtype.element_ty, bitcast=True)
    elif OP == "add":
        out = a + b
    elif OP == "absorb":
        out = (a + b) - a
    elif OP == "mul":
        out = a * b
    elif OP == "div":
        out = a // b
    elif OP == "rem":
        out = a % b
    elif OP == "shift":
        out = a >> b
    elif OP == "less":
        out = a < b
    elif OP == "differs":
        out = a != b
    elif OP == "high":
        out = tl.umulhi(a, b)
    elif OP == "max":
        out = tl.maximum(a, b)
    elif OP == "max_nan":
        out = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "clamp":
        out = tl.clamp(a, 0.0, b)
    elif OP == "clamp_nan":
        out = tl.clamp(a, 0.0, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "pow":
        out = libdevice.pow(a, b)
    elif OP == "asm":
        out = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [a], tl.float32, True, 1)
    elif OP == "philox":
        out = tl.randint(0, a)
    elif OP == "tl.erf":
        out = tl.erf(a)
    elif OP == "tl.sigmoid":
        out = tl.sigmoid(a)
    else:
        out = getattr(libdevice, OP)(a)
    tl.store(out_ptr + i, out, mask=i < n)


def run(device, op, a, b=None, dtype=None):
    out = torch.empty(a.shape, dtype=dtype or a.dtype, device=device)
    pointwise[(triton.cdiv(len(a), 64),)](a.to(device), (a if b is None else b).to(device), out, len(a), op)
    return out.cpu()


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), torch.as_tensor(expected).double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@seeded
@given(pairs=st.lists(st.tuples(st.floats(width=32), st.floats(-100, 100, width=32)), min_size=1, max_size=100))
def test_narrow_floats_round_to_nearest_even(device, dtype, pairs):
    wide, other = torch.tensor(pairs).T.contiguous()
    a, b = wide.to(dtype), other.to(dtype)
    assert_same(run(device, "cast", wide, dtype=dtype), a)
    assert_same(run(device, "add", a, b), a + b)
    assert_same(run(device, "mul", a, b), a * b)


@pytest.mark.parametrize(("dtype", "big"), [(torch.float16, 2048.0), (torch.bfloat16, 256.0)], ids=str)
def test_each_operation_rounds(device, dtype, big):
    a, b = torch.tensor([big, big], dtype=dtype), torch.tensor([1.0, 3.0], dtype=dtype)
    assert run(device, "absorb", a, b).tolist() == [0, 4]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_rounds_and_saturates(device, dtype):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 hardware")
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(run(device, "cast", every, dtype=torch.float32), every.float())
    ladder, top = every.float().nan_to_num(0, 0, 0).unique(), torch.finfo(dtype).max
    x = torch.cat([ladder, (ladder[1:] + ladder[:-1]) / 2, ladder * 1.07, torch.tensor([1e9, -1e9, NAN])])
    assert_same(run(device, "cast", x, dtype=dtype), x.clamp(-top, top).to(dtype))


def test_rounding_toward_zero(device):
    x = torch.tensor([1.0009, -1.0009, 1e6, INF])
    assert run(device, "truncate", x, dtype=torch.float16).tolist() == [1, -1, 65504, INF]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_bitcast_of_narrow_floats(device, dtype):
    x = torch.tensor([0.0, -0.0, 1.5, -3e-6, INF], dtype=dtype)
    assert torch.equal(run(device, "bits", x, dtype=torch.int16), x.view(torch.int16))
    assert_same(run(device, "bits", x.view(torch.int16), dtype=dtype), x)


def test_float_to_integer_saturates(device):
    x = torch.tensor([1.9, -1.9, 3e9, -3e9, INF, NAN])
    assert run(device, "cast", x, dtype=torch.int32).tolist() == [1, -1, 2**31 - 1, -(2**31), 2**31 - 1, 0]
    assert run(device, "cast", x, dtype=torch.uint32).tolist() == [1, 0, 3_000_000_000, 0, 2**32 - 1, 0]


def test_float_to_integer_at_the_odd_widths(device):
    assert run(device, "cast", torch.tensor([1e30, NAN]), dtype=torch.int64).tolist() == [2**63 - 1, -(2**63)]
    assert run(device, "cast", torch.tensor([-5.5, 130.0, 1e9]), dtype=torch.int8).tolist() == [-5, -126, -1]


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("max", [1, NAN, 3, 2]),
        ("max_nan", [NAN, NAN, 3, 2]),
        ("differs", [1, 1, 1, 0]),
        ("less", [0, 0, 0, 0]),
    ],
)
def test_nan_in_comparisons(device, op, expected):
    assert_same(run(device, op, torch.tensor([NAN, NAN, 3, 2]), torch.tensor([1, NAN, 2, 2])), expected)


def test_nan_in_clamp(device):
    x, top = torch.tensor([NAN, -1, 3]), torch.full((3,), 2.0)
    assert_same(run(device, "clamp", x, top), [0, 0, 2])
    assert_same(run(device, "clamp_nan", x, top), [NAN, 0, 2])


@seeded
@given(st.lists(st.tuples(*[st.integers(1 - 2**31, 2**31 - 1).filter(bool)] * 2), min_size=1, max_size=100))
def test_signed_integers_wrap_and_divide_as_in_c(device, pairs):
    a, b = torch.tensor(pairs, dtype=torch.int32).T.contiguous()
    assert run(device, "mul", a, b).tolist() == [(x * y + 2**31) % 2**32 - 2**31 for x, y in pairs]
    assert torch.equal(run(device, "div", a, b), torch.div(a, b, rounding_mode="trunc"))
    assert torch.equal(run(device, "rem", a, b), torch.fmod(a, b))
    assert torch.equal(run(device, "shift", a, b & 31), a >> (b & 31))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.uint32, 32), (torch.uint64, 64)], ids=str)
@seeded
@given(data=st.data())
def test_unsigned_integers(device, dtype, bits, data):
    pairs = data.draw(st.lists(st.tuples(*[st.integers(1, 2**bits - 1)] * 2), min_size=1, max_size=20))
    a, b = (torch.tensor(column, dtype=dtype) for column in zip(*pairs))
    assert run(device, "div", a, b).tolist() == [x // y for x, y in pairs]
    assert run(device, "less", a, b, torch.bool).tolist() == [x < y for x, y in pairs]
    assert run(device, "high", a, b).tolist() == [x * y >> bits for x, y in pairs]


def test_division_by_zero_spoils_only_its_lane(device):
    assert run(device, "div", torch.tensor([7, 7]), torch.tensor([0, 2]))[1] == 3


def test_booleans_add_in_one_bit(device):
    a, b = torch.tensor([True, True, False]), torch.tensor([True, False, False])
    assert run(device, "add", a, b, torch.int32).tolist() == [0, 1, 0]


def test_philox_gives_the_published_first_word(device):
    assert run(device, "philox", torch.zeros(1, dtype=torch.int32), dtype=torch.uint32).item() == 0x6627E8D5


FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("tanh", "log1p", "expm1", "erf", "erfc", "asinh", "rsqrt", "lgamma")},
    "isnan": torch.isnan,
    "isinf": torch.isinf,
    "rint": torch.round,
    "round": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "normcdf": torch.special.ndtr,
    "fast_expf": torch.exp,
    "tl.erf": torch.erf,
    "tl.sigmoid": torch.sigmoid,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(device, name):
    x = torch.tensor([-2.5, -0.5, 0.0, 1e-3, 0.5, 2.5, 7.0, INF, NAN])
    expected = FUNCTIONS[name](x.double()).float()
    torch.testing.assert_close(run(device, name, x), expected, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_power_of_a_negative_base(device):
    out = run(device, "pow", torch.tensor([-2.0, -2.0, 0.0]), torch.tensor([3.0, 0.5, 0.0]))
    torch.testing.assert_close(out, torch.tensor([-8, NAN, 1]), equal_nan=True)


def test_one_instruction_of_inline_assembly(device):
    x = torch.linspace(-3, 3, 20)
    torch.testing.assert_close(run(device, "asm", x), x.tanh(), rtol=1e-3, atol=1e-3)
