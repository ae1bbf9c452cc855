"""Which launches the emulator takes, and what it leaves as it was."""

from typing import NamedTuple

import ptxemu
import pytest
import torch
import triton
import triton.language as tl
from recurrence_support import interpreted
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonJITFunction


class Affine(NamedTuple):
    scale: float
    shift: int


@gluon.jit
def _affine(x, absent, by, negated, SIZE: gl.constexpr):
    block = (gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)) * gl.num_programs(0) + gl.program_id(0)
    i = block * SIZE + gl.arange(0, SIZE, gl.BlockedLayout([1], [32], [4], [0]))
    y = gl.load(x + i) * by.scale + by.shift
    gl.store(x + i, gl.where(negated, -y, y))


@triton.jit
def _plain_double(x):
    i = tl.arange(0, 128)
    tl.store(x + i, 2 * tl.load(x + i))


def test_arguments_and_grid_reach_the_kernel():
    x = torch.arange(12.0 * 128, dtype=torch.float64)
    wanted = -(x * 0.5 - 2**40)
    with ptxemu.emulate(90, "random") as session:
        _affine[lambda named: (named["SIZE"] // 64, 3, 2)](x, None, Affine(0.5, -(2**40)), True, SIZE=128)
    assert torch.equal(x, wanted)
    assert [kernel.name for kernel in session.kernels] == ["_affine"]
    assert ".target sm_90a" in session.kernels[0].asm["ptx"]
    assert session.instructions > 0


def test_compile_only_assembles_and_runs_nothing():
    x = torch.ones(128)
    with ptxemu.compile_only(100) as session:
        _affine[(1,)](x, None, Affine(3.0, 2), False, 128)
    (kernel,) = session.kernels
    assert (x == 1).all()
    assert ".target sm_100a" in kernel.asm["ptx"]
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    assert kernel.metadata.shared == 0


def test_plain_triton_kernels_stay_with_the_interpreter():
    x = torch.ones(128)
    with interpreted(90), ptxemu.emulate(100) as session:
        _plain_double[(1,)](x)
        _affine[(1,)](x, None, Affine(3.0, 2), False, 128)
        _plain_double[(1,)](x)
    assert (x == 16).all()
    assert [kernel.name for kernel in session.kernels] == ["_affine"]


def test_triton_is_left_as_it_was_even_after_an_error():
    before = GluonJITFunction.run, triton.runtime.driver._active, triton.knobs.runtime.add_stages_inspection_hook
    with pytest.raises(ptxemu.Hazard), ptxemu.emulate(100):
        _affine[(1,)](torch.ones(3), None, Affine(3.0, 2), False, 256)
    after = GluonJITFunction.run, triton.runtime.driver._active, triton.knobs.runtime.add_stages_inspection_hook
    assert after == before
    assert not _affine.device_caches


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"arch must be one of \(90, 100\), not 80"), ptxemu.emulate(80):
        pass
    with pytest.raises(ValueError, match=r"schedule must be one of .* not 'soon'"):
        ptxemu.emulate(100, "soon")
    with ptxemu.emulate(100):
        with pytest.raises(ptxemu.Unsupported, match="takes CPU tensors, and x is on meta"):
            _affine[(1,)](torch.ones(128, device="meta"), None, Affine(3.0, 2), False, 128)
        with pytest.raises(ptxemu.Hazard, match=r"the grid \(1, 65536\)"):
            _affine[(1, 65536)](torch.ones(128), None, Affine(3.0, 2), False, 128)
