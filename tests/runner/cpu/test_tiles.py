"""Matrix products, reductions, scans and rearrangements."""

import pytest
import torch
import triton
import triton.language as tl


def integers(*shape, dtype=torch.float32):
    """Small whole numbers, so that any order of summation gives the same bits."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def matmul(a_ptr, b_ptr, out_ptr, K, PRECISION: tl.constexpr):
    rows, i = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 32)
    total = tl.zeros((32, 32), out_ptr.dtype.element_ty)
    for k in range(0, K, 32):
        a = tl.load(a_ptr + rows[:, None] * K + k + i[None, :], mask=k + i[None, :] < K, other=0)
        b = tl.load(b_ptr + i[:, None] * K + k + i[None, :], mask=k + i[None, :] < K, other=0)
        total = tl.dot(a, tl.trans(b), total, input_precision=PRECISION, out_dtype=total.dtype)
    tl.store(out_ptr + rows[:, None] * 32 + i[None, :], total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8], ids=str)
def test_dot_accumulates_wide(device, dtype):
    a, b = integers(64, 70, dtype=dtype) * 7, integers(32, 70, dtype=dtype) * 9
    out = torch.empty(64, 32, dtype=torch.int32 if dtype == torch.int8 else torch.float32, device=device)
    matmul[(2,)](a.to(device), b.to(device), out, 70, None)
    assert torch.equal(out.cpu().double(), a.double() @ b.double().T)


@pytest.mark.parametrize(("precision", "kept"), [("tf32", 0), ("tf32x3", 3 * 2**-12), ("ieee", 3 * 2**-12)])
def test_only_tf32_truncates(device, precision, kept):
    # Three quarters of TF32's last place: rounding would go up.
    a, out = torch.full((32, 32), 1 + 3 * 2**-12, device=device), torch.empty(32, 32, device=device)
    matmul[(1,)](a, torch.eye(32, device=device), out, 32, precision)
    assert out.unique().tolist() == [1 + kept]


@triton.jit
def affine(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@triton.jit
def larger_in_size(a, b):
    if tl.abs(a) > tl.abs(b):
        return tl.abs(a)
    return tl.abs(b)


@triton.jit
def along(x_ptr, out_ptr, OP: tl.constexpr, AXIS: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + at)
    if OP == "sum":
        out = tl.sum(x, AXIS, keep_dims=True)
    elif OP == "count":
        out = tl.sum(tl.full((8, 16), 1, tl.int32), AXIS, keep_dims=True)
    elif OP == "max":
        out = tl.max(x, AXIS, keep_dims=True)
    elif OP == "argmax":
        out = tl.argmax(x, AXIS, keep_dims=True)
    elif OP == "branching":
        out = tl.reduce(x, AXIS, larger_in_size, keep_dims=True)
    elif OP == "cumsum":
        out = tl.cumsum(x, AXIS)
    elif OP == "reversed":
        out = tl.cumsum(x, AXIS, reverse=True)
    elif OP == "recurrence":
        out = tl.associative_scan((tl.full((8, 16), -1, x.dtype), x), AXIS, affine)[1]
    elif OP == "backward":
        out = tl.associative_scan((tl.full((8, 16), -1, x.dtype), x), AXIS, affine, reverse=True)[1]
    elif OP == "gather":
        out = tl.gather(x, tl.abs(x).to(tl.int32), AXIS)
    elif OP == "sort":
        out = tl.sort(x)
    elif OP == "swap_pairs":
        even, odd = tl.split(tl.reshape(x, (8, 8, 2)))
        out = tl.reshape(tl.join(odd, even), (8, 16))
    elif OP == "transpose":
        out = tl.reshape(tl.trans(x), (8, 16))
    elif OP == "map":
        out = tl.map_elementwise(larger_in_size, x, x + 1)
    elif OP == "histogram":
        out = tl.histogram(tl.reshape(x + 4, (128,)).to(tl.int32), 16)[None, :]
    tl.store(out_ptr + at, tl.broadcast_to(out, (8, 16)))


def recurrence(x, dim):
    steps = list(x.unbind(dim))
    for index in range(1, len(steps)):
        steps[index] = steps[index] - steps[index - 1]
    return torch.stack(steps, dim)


ALONG_AN_AXIS = {
    "sum": lambda x, dim: x.sum(dim, keepdim=True),
    "count": lambda x, dim: torch.tensor(x.shape[dim]),
    "max": lambda x, dim: x.amax(dim, keepdim=True),
    "argmax": lambda x, dim: x.argmax(dim, keepdim=True),
    "branching": lambda x, dim: x.abs().amax(dim, keepdim=True),
    "cumsum": torch.cumsum,
    "reversed": lambda x, dim: x.flip(dim).cumsum(dim).flip(dim),
    "recurrence": recurrence,
    "backward": lambda x, dim: recurrence(x.flip(dim), dim).flip(dim),
    "gather": lambda x, dim: x.gather(dim, x.abs().long()),
}
WHOLE_TILE = {
    "sort": lambda x: x.sort().values,
    "swap_pairs": lambda x: x.view(3, 8, 8, 2).flip(-1).view(3, 8, 16),
    "transpose": lambda x: x.mT.reshape(3, 8, 16),
    "map": lambda x: torch.maximum(x.abs(), (x + 1).abs()),
    "histogram": lambda x: ((x + 4).view(3, 128, 1) == torch.arange(16)).sum(1, keepdim=True),
}


def run(device, x, op, axis=1):
    out = torch.empty(x.shape, device=device)
    along[(len(x),)](x.to(device), out, op, axis)
    return out.cpu()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", ALONG_AN_AXIS)
def test_along_an_axis(device, op, axis):
    x = integers(3, 8, 16)
    assert torch.equal(run(device, x, op, axis), ALONG_AN_AXIS[op](x, axis + 1).float().expand_as(x))


@pytest.mark.parametrize("op", WHOLE_TILE)
def test_whole_tile(device, op):
    x = integers(3, 8, 16)
    assert torch.equal(run(device, x, op), WHOLE_TILE[op](x).float().expand_as(x))


def test_max_drops_nan(device):
    x = torch.ones(1, 8, 16)
    x[0, :, 3] = torch.nan
    assert run(device, x, "max").unique().tolist() == [1]


def test_a_half_precision_sum_overflows(device):
    assert run(device, torch.full((1, 8, 16), 6e4, dtype=torch.float16), "sum").isinf().all()
