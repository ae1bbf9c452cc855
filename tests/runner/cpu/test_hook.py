"""What the interpreter reports and refuses, and how it stands in for a compiled kernel."""

import contextlib
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.errors import OutOfResources

from kernelvet.runner import cpu
from kernelvet.runner.signals import CannotJudge, DeviceFault, TooSlow


@triton.jit
def copy(x_ptr, out_ptr, shift, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i + shift))


@triton.jit
def repeat(out_ptr, n, WHILE: tl.constexpr):
    x = 0.0
    if WHILE:
        while x < n:
            x += 1.0
    else:
        for _ in range(n):
            x = tl.erf(x) + 1.0
    tl.store(out_ptr, x)


def test_a_stray_load_reads_nan(interpreter):
    out = torch.zeros(8)
    copy[(1,)](torch.arange(7.0)[2:], out, 0, 8)
    assert out[:5].tolist() == [2, 3, 4, 5, 6] and out[5:].isnan().all()
    assert interpreter.stray == [cpu.Stray("copy", False, "x_ptr", 5, 3)]
    interpreter.begin(10**9, compile=False)
    assert (interpreter.stray, interpreter.work) == ([], 0)


def test_a_stray_store_is_dropped(interpreter):
    memory = bytearray(32)
    copy[(1,)](torch.ones(8), torch.frombuffer(memory, dtype=torch.float32, count=6), 0, 8)
    assert torch.frombuffer(memory, dtype=torch.float32).tolist() == [1] * 6 + [0] * 2
    assert interpreter.stray == [cpu.Stray("copy", True, "out_ptr", 6, 2)]


def test_straying_into_another_argument_is_still_straying(interpreter):
    x, out = torch.ones(8), torch.zeros(8)
    shift = (out.data_ptr() - x.data_ptr()) // 4
    copy[(1,)](x, out, shift, 8)
    assert interpreter.stray == [cpu.Stray("copy", False, "x_ptr", shift, 8)]


@pytest.mark.parametrize(("size", "shift"), [(0, 0), (8, -(2**31)), (8, 2**62)])
def test_wild_loads_do_not_crash(interpreter, size, shift):
    out = torch.zeros(8)
    copy[(1,)](torch.ones(size), out, shift, 8)
    assert out.isnan().all() and interpreter.stray[0].count == 8


def test_grid_limits(interpreter):
    out = torch.zeros(8)
    copy[(1, 0)](torch.ones(8), out, 0, 8)
    assert not out.any()
    for grid in ((2**31,), (1, 65536), (1, 1, 65536)):
        with pytest.raises(DeviceFault, match="invalid argument"):
            copy[grid](out, out, 0, 8)


@pytest.mark.parametrize(("programs", "trips"), [(2**31 - 1, 2), (1, 10**9)])
def test_too_much_work_is_foreseen(interpreter, programs, trips):
    interpreter.begin(10**8, compile=False)
    with pytest.raises(TooSlow) as raised:
        repeat[(programs,)](torch.zeros(1), trips, False)
    assert interpreter.work < 10**7 and interpreter.gave_up == str(raised.value)


def test_a_while_loop_is_not_cut_short(interpreter):
    works = []
    for budget in (10**9, 10**5):
        interpreter.begin(budget, compile=False)
        with pytest.raises(TooSlow) if works else contextlib.nullcontext():
            repeat[(1,)](torch.zeros(1), 1000, True)
        works.append(interpreter.work)
    assert works[1] > 0.99 * works[0]


@triton.jit
def awkward(x_ptr, KIND: tl.constexpr):
    if KIND == "assembly":
        tl.store(x_ptr, tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1))
    elif KIND == "address":
        tl.store(tl.load(x_ptr).to(tl.pointer_type(tl.int32)), 1)
    elif KIND == "barrier":
        tl.atomic_add(x_ptr, 1)
        while tl.atomic_add(x_ptr, 0) < tl.num_programs(0):
            pass
    elif KIND == "assert":
        tl.device_print("ignored {", tl.load(x_ptr))
        tl.device_assert(tl.load(x_ptr) > 0, "not positive")
    else:
        tl.store(x_ptr + tl.arange(0, 3), 0)


@pytest.mark.parametrize("kind", ["assembly", "address", "barrier"])
def test_what_cannot_be_run_is_not_judged(interpreter, kind):
    with pytest.raises(CannotJudge, match=r"cannot run .*(assembly|address|waits)") as raised:
        awkward[(2,)](torch.zeros(1, dtype=torch.int64), kind)
    assert interpreter.gave_up == str(raised.value)


def test_an_internal_error_is_not_charged_to_the_kernel(interpreter, monkeypatch):
    monkeypatch.setattr("kernelvet.runner.cpu.memory.Memory.load", None)
    with pytest.raises(CannotJudge, match="TypeError"):
        copy[(1,)](torch.ones(8), torch.ones(8), 0, 8)


def test_the_kernels_own_errors_are_a_gpus(interpreter):
    x = torch.zeros(4, dtype=torch.int64)
    with pytest.raises(triton.CompilationError, match="power of 2"):
        awkward[(1,)](x, "range")
    awkward[(1,)](x, "assert")
    with pytest.raises(DeviceFault, match="not positive"):
        awkward[(1,)](x, "assert", debug=True)


def test_a_dispatch_mode_does_not_see_inside_a_kernel(interpreter):
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, func, *args, **kwargs):
            raise AssertionError(func)

    out = torch.zeros(1)
    with Refuse():
        repeat[(1,)](out, 2, False)
    assert out.item() == pytest.approx(1.8427008)


@triton.jit
def square(x_ptr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(x_ptr + at, tl.dot(x, x))


def test_a_kernel_that_does_not_fit_keeps_failing():
    state = cpu.install(90, 64, contextlib.nullcontext)
    try:
        x = torch.ones(32, 32, dtype=torch.float16)
        kernel = square[(1,)](x)
        assert kernel.name == "square" and kernel.compiled is None and "tt.dot" in kernel.asm["ttir"]
        for compile in (True, False):
            state.begin(10**9, compile)
            with pytest.raises(OutOfResources, match="shared memory"):
                square[(1,)](x)
        assert "sm_90" in kernel.compiled.asm["ptx"] and x.unique().tolist() == [32]
    finally:
        state.uninstall()


def test_a_warmed_up_kernel_can_be_inspected_and_launched(interpreter):
    x, out = torch.ones(8), torch.zeros(8)
    kernel = copy.warmup(x, out, 0, BLOCK=8, grid=(1,))
    kernel._init_handles()
    limit = triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"]
    assert kernel.n_regs > 0 and kernel.metadata.shared <= limit and not out.any()
    kernel[(1, 1, 1)](x, out, 0, 8)
    assert out.all()


def test_preload_leaves_a_process_fit_to_fork():
    script = """
import psutil, sys, triton
from kernelvet.runner import cpu
before = psutil.Process().num_threads(), triton.compiler.compile
cpu.preload()
assert psutil.Process().num_threads() <= before[0] and triton.compiler.compile is before[1]
with cpu.pretend_cuda(90):
    assert "torch._dynamo" not in sys.modules
    import torch._dynamo
    assert torch.compile(lambda x: x + 1, disable=True)(torch.zeros(1, device="cuda")).is_cuda
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
