"""PyTorch's own fp32 result must lie within the noise model, and that result scaled by 1.001 must not."""

import pytest
import torch
import torch.nn.functional as F
from oracle_support import compare, expectation, randn
from torch import nn

from kernelvet.oracle.noise import Model
from kernelvet.tensors import map_tensors

LABELS = torch.arange(4 * 12 * 10).reshape(4, 12, 10) % 6
ROWS = torch.tensor([0, 2, 2, 1])


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = build()
        for parameter in module.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
    return module


def flat(module):
    return lambda x: module(x.flatten(0, 1))


def in_place(x):
    y = torch.empty_like(x)
    torch.mul(x, 3, out=y)
    y[:, 1::2].add_(x[:, ::2]).tanh_()
    return y.t_() if y.dim() == 2 else y


def gradient(function):
    def differentiate(x):
        with torch.enable_grad():
            y = function(x.requires_grad_())
            return torch.autograd.grad(y, x, randn(*y.shape, seed=1))

    return differentiate


ATTENTION = seeded(lambda: nn.MultiheadAttention(10, 2))
FOLLOWED = {
    "conv": seeded(lambda: nn.Conv2d(6, 4, 3, padding=1, groups=2)),
    "transposed conv": seeded(lambda: nn.ConvTranspose2d(6, 4, 3, stride=2)),
    "conv3d": lambda x: seeded(lambda: nn.Conv3d(1, 2, 3))(x[:, None]),
    "linear": seeded(lambda: nn.Linear(10, 7)),
    "einsum": lambda x: torch.einsum("bcij,bckj->bik", x, x),
    "batch norm": seeded(lambda: nn.BatchNorm2d(6)),
    "batch norm in eval": seeded(lambda: nn.BatchNorm2d(6).eval()),
    "instance norm": seeded(lambda: nn.InstanceNorm2d(6, affine=True)),
    "group norm": seeded(lambda: nn.GroupNorm(3, 6)),
    "layer norm": seeded(lambda: nn.LayerNorm((12, 10))),
    "rms norm": seeded(lambda: nn.RMSNorm(10)),
    "normalize": F.normalize,
    "moments": lambda x: (*torch.var_mean(x, (1, 2)), x.std(), x.var(-1, correction=0, keepdim=True)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(0), x.flip(1), is_causal=True),
    "multi-head attention": lambda x: ATTENTION(x[0], x[1], x[2]),
    "lstm": flat(seeded(lambda: nn.LSTM(10, 8, 2, bidirectional=True))),
    "gru": flat(seeded(lambda: nn.GRU(10, 8))),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp((1, 2))),
    "scans": lambda x: (x.cumsum(2), x.cumprod(-1), x.logcumsumexp(1), x.prod(0)),
    "pools": lambda x: (F.avg_pool2d(x, 3), F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, 5)),
    "interpolation": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "activations": lambda x: [f(x) for f in (F.mish, F.silu, F.selu, F.softplus, F.hardswish, F.logsigmoid, F.glu)],
    "powers": lambda x: (x**3, x.abs() ** 0.3, 2**x, x.sin(), x.cosh(), x % 0.7),
    "losses": lambda x: (F.mse_loss(x, x.flip(0)), F.smooth_l1_loss(x, x.flip(1)), F.cross_entropy(x, LABELS)),
    "divergence": lambda x: F.kl_div(x.log_softmax(1), x.flip(0).softmax(1), reduction="batchmean"),
    "scatter": lambda x: (x.new_zeros(3, 6, 12, 10).index_add_(0, ROWS, x), x[ROWS]),
    "top k": lambda x: tuple((x * 1.5).topk(3)),
    "in place": in_place,
    "cast": lambda x: (x.double() * 3).float() + torch.arange(10) / 7,
    "conv backward": gradient(seeded(lambda: nn.Conv2d(6, 4, 3))),
    "layer norm backward": gradient(seeded(lambda: nn.LayerNorm(10))),
    "batch norm backward": gradient(seeded(lambda: nn.BatchNorm2d(6))),
    "softmax backward": gradient(lambda x: F.gelu(x).softmax(-1)),
}
UNFOLLOWED = {
    "aten._fft_r2c": lambda x: torch.fft.rfft(x).abs(),
    "aten._linalg_solve_ex": lambda x: torch.linalg.solve(x[0, 0, :10] + 8 * torch.eye(10), x[1, 0, :10]),
    "a value read with .item()": lambda x: x / x.abs().sum().item(),
    "values computed outside PyTorch": lambda x: torch.from_numpy(x.numpy().cumsum(-1)) * 2,
    "a tensor's bits read as another dtype": lambda x: (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32).sum(1),
}


@pytest.mark.parametrize("name", [*FOLLOWED, *UNFOLLOWED])
def test_pytorch_is_within_the_noise_and_a_thousandth_more_is_not(name):
    function, x = {**FOLLOWED, **UNFOLLOWED}[name], randn(4, 6, 12, 10)
    with torch.no_grad():
        own = function(x.clone())
    assert compare(function, own, x).mismatch is None
    assert compare(function, map_tensors(lambda t: t * 1.001 if t.is_floating_point() else t, own), x).mismatch
    expected = expectation(function, x)
    expected.band(Model(), 1)
    assert expected.unfollowed == ({name} & UNFOLLOWED.keys())


@pytest.mark.parametrize("name", ["conv", "layer norm", "attention", "softmax", "losses"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fp32_inside_and_one_rounding_passes_in_16_bits(name, dtype):
    x = randn(4, 6, 12, 10).to(dtype)

    def narrow(x):
        function = FOLLOWED[name]
        if isinstance(function, nn.Module):
            return torch.func.functional_call(function, {n: p.to(dtype) for n, p in function.named_parameters()}, x)
        return function(x)

    with torch.no_grad():
        assert compare(narrow, map_tensors(lambda t: t.to(dtype), FOLLOWED[name](x.float())), x).mismatch is None


def test_a_random_reference_is_replayed_with_the_numbers_it_drew():
    def reference(x):
        torch.manual_seed(3)
        return F.dropout(x, 0.5) + torch.rand_like(x)

    x = randn(16, 32)
    assert compare(reference, reference(x), x).mismatch is None
    assert compare(reference, F.dropout(x, 0.5) + torch.rand_like(x), x).mismatch
