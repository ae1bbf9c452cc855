"""Triton's compiler lays out the operands and the emulator reads them, so a right product checks one by the other."""

import ptxemu
import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from .kernels import offsets, product, randn, relative_error, scan, scan_reference

# M, N, K and the options. Between them: each source of A, both majors of B, each swizzle, and several atoms.
PRODUCTS = [
    (64, 64, 64, {}),
    (128, 128, 128, {"left": "transposed", "warps": 8}),
    (64, 128, 128, {"left": "transposed", "b_major": "K", "shape": "16x256b", "warps": 8}),
    (128, 64, 128, {"left": "registers", "b_major": "K"}),
    (64, 128, 64, {"left": "registers", "shape": "16x256b"}),
    (128, 64, 64, {"swizzle": 64, "shape": "16x128b"}),
    (64, 64, 64, {"swizzle": 32, "left": "transposed", "b_major": "K", "shape": "16x64b"}),
    (64, 64, 64, {"dtype": torch.float16}),
    (128, 64, 32, {"dtype": torch.float32, "b_major": "K"}),
]


def operands(m, n, k, dtype=torch.bfloat16, **options):
    """Numbers with few enough bits for every format, tf32 included."""
    return randn(m, k).to(dtype), randn(k, n, seed=1).to(dtype), options


@pytest.mark.parametrize("arch", ptxemu.ARCHS)
@pytest.mark.parametrize(("m", "n", "k", "options"), PRODUCTS)
def test_product(arch, m, n, k, options):
    a, b, options = operands(m, n, k, **options)
    with ptxemu.emulate(arch) as session:
        got = product(a, b, arch, **options)
    assert {90: "wgmma.mma_async", 100: "tcgen05.mma"}[arch] in session.kernels[0].asm["ptx"]
    assert relative_error(got, a.double() @ b.double()) < 1e-6


@pytest.mark.parametrize("arch", ptxemu.ARCHS)
def test_pipelined_scan_is_right_and_the_same_under_every_schedule(arch):
    x, results = randn(2, 5, 64, 64), []
    for schedule, seed in [("late", 0), ("early", 0), ("random", 0), ("random", 1), ("random", 2)]:
        with ptxemu.emulate(arch, schedule, seed):
            results.append(scan(x, arch))
    (y, final), (wanted_y, wanted_final) = results[0], scan_reference(x)
    assert relative_error(y, wanted_y) < 4e-3
    assert relative_error(final, wanted_final) < 1e-6
    assert all(torch.equal(other_y, y) and torch.equal(other_final, final) for other_y, other_final in results)


@gluon.jit
def _warp_product(a, b, out, WIDTH: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8])
    plain: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    left = gl.convert_layout(gl.load(a + offsets(32, 32, plain)), gl.DotOperandLayout(0, layout, WIDTH))
    right = gl.convert_layout(gl.load(b + offsets(32, 32, plain)), gl.DotOperandLayout(1, layout, WIDTH))
    result = ampere.mma_v2(left, right, gl.full([32, 32], 1, gl.float32, layout), input_precision="tf32")
    gl.store(out + offsets(32, 32, plain), gl.convert_layout(result, plain))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_warp_level_product(dtype):
    a, b, _ = operands(32, 32, 32, dtype)
    out = torch.zeros(32, 32)
    with ptxemu.emulate(100) as session:
        _warp_product[(1,)](a, b, out, 4 // dtype.itemsize)
    assert "mma.sync" in session.kernels[0].asm["ptx"]
    assert relative_error(out, a.double() @ b.double() + 1) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k", "options"), PRODUCTS)
def test_product_agrees_with_the_gpu(gpu_arch, m, n, k, options):
    a, b, options = operands(m, n, k, **options)
    real = product(a.cuda(), b.cuda(), gpu_arch, **options).cpu()
    with ptxemu.emulate(gpu_arch):
        emulated = product(a, b, gpu_arch, **options)
    assert relative_error(emulated, real) < 5e-6


@pytest.mark.gpu
def test_scan_agrees_with_the_gpu_before_and_after(gpu_arch):
    x = randn(2, 5, 64, 64)
    before = scan(x.cuda(), gpu_arch)
    with ptxemu.emulate(gpu_arch):
        y, final = scan(x, gpu_arch)
    after = scan(x.cuda(), gpu_arch)
    assert all(map(torch.equal, before, after))
    assert relative_error(final, before[1].cpu()) < 5e-6
    # The tensor cores truncate as they add, which turns a few roundings to bfloat16 the other way.
    assert (y == before[0].cpu()).float().mean() > 0.98
    assert relative_error(y, before[0].cpu()) < 5e-4
