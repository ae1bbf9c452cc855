"""TMA's boxes at the edges of a tensor."""

import ptxemu
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from .kernels import SWIZZLED, new_barrier, offsets, randn


@gluon.jit
def _fetched(tensor, corner):
    tile = gl.allocate_shared_memory(tensor.dtype, tensor.block_shape, tensor.layout)
    barrier = new_barrier()
    mbarrier.expect(barrier, tensor.block_type.nbytes)
    tma.async_copy_global_to_shared(tensor, corner, barrier, tile)
    mbarrier.wait(barrier, 0)
    mbarrier.invalidate(barrier)
    return tile


@gluon.jit(do_not_specialize=["row", "column"])
def _read_box(tensor, out, row, column):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    gl.store(out + offsets(16, 128, layout), _fetched(tensor, [row, column]).load(layout))


def read_box(x, row, column, padding="zero"):
    out = x.new_empty(16, 128)
    _read_box[(1,)](TensorDescriptor.from_tensor(x, [16, 128], SWIZZLED, padding), out, row, column)
    return out


@given(row=st.integers(-20, 30), column=st.integers(-17, 20), padding=st.sampled_from(["zero", "nan"]))
def test_load_fills_what_lies_outside_the_tensor(row, column, padding):
    x = randn(25, 160)[:, :136]
    padded = torch.nn.functional.pad(x, (200, 200, 200, 200), value=torch.nan if padding == "nan" else 0)
    with ptxemu.emulate(90):
        got = read_box(x, row, 8 * column, padding)
    wanted = padded[200 + row :][:16, 200 + 8 * column :][:, :128]
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@gluon.jit(do_not_specialize=["start", "count", "kept"])
def _copy_ragged(source, target, start, count, kept):
    outer, middle, row = to_ragged_indices(start, count, 0)
    tile = _fetched(source, [outer, middle, row, 0])
    fence_async_shared()
    outer, middle, row = to_ragged_indices(start, kept, 0)
    tma.async_copy_shared_to_global(target, [outer, middle, row, 0], tile)
    tma.store_wait(0)
    tile._keep_alive()


def copy_ragged(x, start, count, kept):
    """Loads `count` rows from `start` into a box of 64, and stores `kept` of the box's rows into a tensor of ones."""
    y = torch.ones_like(x)
    plain = [create_ragged_descriptor(each, [64, 128]) for each in (x, y)]
    layout = gl.NVMMASharedLayout(128, 16, rank=4)
    ragged = [TensorDescriptor(each.base, each.shape, each.strides, each.block_shape, layout) for each in plain]
    _copy_ragged[(1,)](*ragged, start, count, kept)
    return y


@given(start=st.integers(0, 36), count=st.integers(0, 64), kept=st.integers(0, 64), arch=st.sampled_from([90, 100]))
def test_ragged_descriptors_read_zeros_and_drop_writes_past_the_end(start, count, kept, arch):
    x = randn(100, 128)
    wanted = torch.ones_like(x)
    wanted[start : start + kept] = 0
    wanted[start : start + min(count, kept)] = x[start : start + min(count, kept)]
    with ptxemu.emulate(arch):
        assert torch.equal(copy_ragged(x, start, count, kept), wanted)


@gluon.jit
def _read_vector(tensor, out, start):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    gl.store(out + gl.arange(0, 64, layout), _fetched(tensor, [start]).load(layout))


def read_vector(x, start, claimed=None):
    out = x.new_empty(64)
    layout = gl.NVMMASharedLayout(0, 32, rank=1)
    _read_vector[(1,)](TensorDescriptor(x, [claimed or len(x)], [1], [64], layout), out, start)
    return out


def test_unswizzled_vector():
    x = torch.arange(100.0)
    with ptxemu.emulate(100):
        assert read_vector(x, 60).tolist() == [*range(60, 100), *[0] * 24]


def test_box_must_start_at_a_multiple_of_16_bytes():
    with ptxemu.emulate(100), pytest.raises(ptxemu.Hazard, match="starts at element 2 of a row"):
        read_vector(torch.arange(100.0), 2)


def test_descriptor_that_claims_more_than_its_tensor_is_out_of_bounds():
    with ptxemu.emulate(100), pytest.raises(ptxemu.Hazard, match=r"out of bounds: .* of tensor, which has 400"):
        read_vector(torch.arange(100.0), 60, claimed=200)


@pytest.mark.gpu
def test_copies_agree_with_the_gpu(gpu_arch):
    def copies(device):
        x, vector = randn(100, 128).to(device), torch.arange(100.0, device=device)
        return read_box(x, -3, 40), read_box(x, 90, -8), copy_ragged(x, 30, 20, 45), read_vector(vector, 60)

    real = [each.cpu() for each in copies("cuda")]
    with ptxemu.emulate(gpu_arch):
        assert all(map(torch.equal, copies("cpu"), real))
