"""Mistakes made in a kernel's source, each beside the version that is right."""

import ptxemu
import pytest
import torch
from ptxemu import scheduler
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .kernels import SWIZZLED, new_barrier, offsets, placed, result_layout

THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@pytest.fixture(params=ptxemu.SCHEDULES)
def emulated(request):
    with ptxemu.emulate(100, request.param):
        yield


@gluon.jit(do_not_specialize=["shift", "stride"])
def _copy(x, y, shift, stride):
    i = gl.arange(0, 128, THREADS)
    gl.store(y + gl.program_id(0) * stride + i, gl.load(x + i + shift) + gl.program_id(0))


@pytest.mark.parametrize("shift", [-1, 1, 128])
def test_load_outside_its_tensor(emulated, shift):
    both = torch.zeros(256)  # a shift of 128 lands squarely in y, on the host
    with pytest.raises(ptxemu.Hazard, match=r"ld\.global.* out of bounds: 4 bytes at byte -?\d+ of x, which has 512"):
        _copy[(1,)](both[:128], both[128:], shift, 0)


def test_blocks_that_share_an_element(emulated):
    x, y = torch.zeros(128), torch.zeros(256)
    _copy[(2,)](x, y, 0, 128)
    assert y.tolist() == [0] * 128 + [1] * 128
    with pytest.raises(ptxemu.Hazard, match=r"overwrites element 127 of y, written by block .* blocks run in no order"):
        _copy[(2,)](x, y, 0, 127)


@gluon.jit
def _reverse_through_global(scratch, out, BARRIER: gl.constexpr):
    i = gl.arange(0, 128, THREADS)
    gl.store(scratch + i, i)
    if BARRIER:
        gl.thread_barrier()
    gl.store(out + i, gl.load(scratch + 127 - i))


def test_warps_that_exchange_through_global_memory(emulated):
    scratch, out = torch.zeros(2, 128, dtype=torch.int32)
    _reverse_through_global[(1,)](scratch, out, True)
    assert out.tolist() == list(range(127, -1, -1))
    with pytest.raises(ptxemu.Hazard, match=r"of scratch, written by warp \d .* no barrier"):
        _reverse_through_global[(1,)](scratch, out, False)


@gluon.jit(do_not_specialize=["index"])
def _shared_row(out, index, USED: gl.constexpr):
    rows = gl.allocate_shared_memory(gl.float32, [2, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    rows.index(0).store(gl.full([128], 3, gl.float32, THREADS))
    i = gl.arange(0, 128, THREADS)
    gl.store(out + i, gl.where(i < USED, rows.index(index).load(THREADS), 0))


def test_shared_memory_outside_the_allocation(emulated):
    with pytest.raises(ptxemu.Hazard, match=r"out of bounds: \d+ bytes at \d+, in 1024 bytes of shared memory"):
        _shared_row[(1,)](torch.zeros(128), 2, 128)


def test_unwritten_memory_is_an_error_only_if_it_reaches_a_result(emulated):
    out = torch.ones(128)
    _shared_row[(1,)](out, 0, 5)
    assert out.sum() == 15
    with pytest.raises(ptxemu.Hazard, match=r"\.shared.* never written, and element 0 of out comes out NaN"):
        _shared_row[(1,)](out, 1, 5)


@gluon.jit
def _chained(out, MISTAKE: gl.constexpr):
    """Multiplies ones by ones, and then part of the result's bits, as a left operand, by ones again."""
    layout: gl.constexpr = result_layout(128, 64, 4, 100)
    ones = gl.allocate_shared_memory(gl.bfloat16, [128, 64], SWIZZLED, gl.full([128, 64], 1, gl.bfloat16, layout))
    first = blackwell.allocate_tensor_memory(gl.float32, [128, 64], placed(128, 64))
    second = blackwell.allocate_tensor_memory(gl.float32, [128, 64], placed(128, 64))
    barrier = new_barrier()
    fence_async_shared()
    gl.thread_barrier()
    blackwell.tcgen05_mma(ones, ones.slice(0, 64), first, use_acc=False)
    if MISTAKE != "no wait":
        blackwell.tcgen05_commit(barrier)
        mbarrier.wait(barrier, 0)
    gl.thread_barrier()
    operand = first.slice(0, 32)._reinterpret(gl.bfloat16, [128, 64], placed(128, 64))
    blackwell.tcgen05_mma(operand, ones.slice(0, 64), second, use_acc=False)
    if MISTAKE == "operand overwritten":
        ones.store(gl.zeros([128, 64], gl.bfloat16, layout))
    blackwell.tcgen05_commit(barrier)
    mbarrier.wait(barrier, 0 if MISTAKE == "no wait" else 1)
    gl.store(out + offsets(128, 64, layout), second.load(layout))
    mbarrier.invalidate(barrier)


def test_mmas_are_ordered_only_on_one_accumulator(emulated):
    out = torch.zeros(128, 64)
    _chained[(1,)](out, "")
    assert (out == 32 * 64).all()  # as two bfloat16s, a float32 64 is 0 and 64
    with pytest.raises(ptxemu.Hazard, match=r"`@\S+ tcgen05\.mma.* reads column .* no tcgen05\.commit"):
        _chained[(1,)](out, "no wait")
    with pytest.raises(ptxemu.Hazard, match=r"overwrites .* of shared memory, read by warp 0 at .*tcgen05\.mma"):
        _chained[(1,)](out, "operand overwritten")


@gluon.jit
def _two_phases():
    barrier = new_barrier()
    for phase in gl.static_range(2):
        mbarrier.arrive(barrier)
        mbarrier.wait(barrier, phase)
    gl.thread_barrier()
    mbarrier.invalidate(barrier)


def _without_barrier_after_first_wait(ptx):
    before, wait, after = ptx.partition("mbarrier.try_wait")
    return before + wait + after.replace("bar.sync \t0;", "", 1)


@pytest.mark.parametrize("schedule", ptxemu.SCHEDULES)
def test_phase_that_can_overtake_a_slow_warp(schedule):
    with ptxemu.emulate(100, schedule):
        _two_phases[(1,)]()
    overtaking = ptxemu.emulate(100, schedule, edit=_without_barrier_after_first_wait)
    with overtaking, pytest.raises(ptxemu.Hazard, match=r"can end before warp \d has seen the phase before|deadlock"):
        _two_phases[(1,)]()


@gluon.jit
def _send(target, WAITS: gl.constexpr):
    ones = gl.full([64, 64], 1, gl.bfloat16, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    tile = gl.allocate_shared_memory(gl.bfloat16, [64, 64], SWIZZLED, ones)
    fence_async_shared()
    tma.async_copy_shared_to_global(target, [0, 0], tile)
    if WAITS:
        tma.store_wait(0)


def test_exit_with_a_store_in_flight(emulated):
    out = torch.zeros(64, 64, dtype=torch.bfloat16)
    _send[(1,)](TensorDescriptor.from_tensor(out, [64, 64], SWIZZLED), True)
    assert (out == 1).all()
    with pytest.raises(ptxemu.Hazard, match=r"cp\.async\.bulk\.tensor.* the block can exit while this is in flight"):
        _send[(1,)](TensorDescriptor.from_tensor(out, [64, 64], SWIZZLED), False)


@gluon.jit
def _count_halvings(x):
    """Each thread loops for as long as its own number needs, and then the warps sum the counts."""
    i = gl.arange(0, 128, THREADS)
    LOOP: gl.constexpr = """{ .reg .b32 n; .reg .pred p; mov.b32 n, $1; mov.b32 $0, 0;
        again: shr.s32 n, n, 1; add.s32 $0, $0, 1; setp.ne.s32 p, n, 0; @p bra again; }"""
    counts = gl.inline_asm_elementwise(LOOP, "=r,r", [gl.load(x + i)], gl.int32, True, 1)
    gl.store(x + i, counts + 1000 * gl.sum(counts, 0))


def test_threads_that_diverge_meet_again(emulated):
    x = torch.arange(1, 129, dtype=torch.int32) ** 3
    counts = [value.bit_length() for value in x.tolist()]
    _count_halvings[(1,)](x)
    assert x.tolist() == [count + 1000 * sum(counts) for count in counts]


def test_endless_loop(emulated, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_INSTRUCTIONS", 2000)
    with pytest.raises(ptxemu.Hazard, match="has not ended after 2000 instructions"):
        _count_halvings[(1,)](torch.full((128,), -1, dtype=torch.int32))


@gluon.jit
def _produce(slot, full, empty, count):
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [1], [0])
    for i in range(count):
        mbarrier.wait(empty, i & 1 ^ 1)
        slot.store(gl.arange(0, 128, layout) * i)
        mbarrier.arrive(full)


@gluon.jit
def _consume(slot, full, empty, count, out, RELEASES_EARLY: gl.constexpr):
    total = gl.zeros([128], gl.int32, THREADS)
    for i in range(count):
        mbarrier.wait(full, i & 1)
        if RELEASES_EARLY:
            mbarrier.arrive(empty)
        total += slot.load(THREADS)
        if not RELEASES_EARLY:
            gl.thread_barrier()
            mbarrier.arrive(empty)
    gl.store(out + gl.arange(0, 128, THREADS), total)


@gluon.jit
def _specialised(out, count, RELEASES_EARLY: gl.constexpr):
    slot = gl.allocate_shared_memory(gl.int32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full, empty = new_barrier(), new_barrier()
    gl.warp_specialize(
        [(_consume, (slot, full, empty, count, out, RELEASES_EARLY)), (_produce, (slot, full, empty, count))], [1], [24]
    )


def test_producer_and_consumer_warps(emulated):
    out = torch.zeros(128, dtype=torch.int32)
    _specialised[(1,)](out, 5, False)
    assert out.tolist() == [10 * i for i in range(128)]
    with pytest.raises(ptxemu.Hazard, match=r"of shared memory, (read|written) by warp .* no barrier"):
        _specialised[(1,)](out, 5, True)


@gluon.jit
def _store_by_hand(x, TEXT: gl.constexpr):
    """Runs PTX in which $1 is the thread's number, $2 is x, and global_smem starts with an mbarrier."""
    barrier = new_barrier()
    gl.thread_barrier()
    gl.inline_asm_elementwise(TEXT + " mov.b32 $0, 0;", "=r,r,l", [gl.arange(0, 128, THREADS), x], gl.int32, False, 1)
    mbarrier.arrive(barrier)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("st.global.b32 [$2], $1;", "two threads store different values to element 0 of x|no barrier"),
        ("st.global.b32 [$2+2], 0;", "global address 0x[0-9a-f]+ is not a multiple of 4"),
        ("st.shared.b32 [global_smem], $1;", "two threads store different values to byte 0"),
        ("st.shared.b32 [global_smem], 0; bar.sync 0;", r"the mbarrier was overwritten at .*st\.shared"),
        ("mbarrier.init.shared::cta.b64 [global_smem], 1;", "never invalidated"),
        ("mbarrier.arrive.shared::cta.b64 _, [global_smem];", "arrivals are too many"),
        ("bar.sync 1, 160;", r"deadlock: warps \[0, 1, 2, 3\] wait here"),
        ("{ .reg .pred p; setp.lt.u32 p, $1, 5; @p bar.sync 1; }", "only part of a warp"),
        ("trap;", "the kernel traps"),
    ],
)
def test_broken_rule(emulated, text, message):
    x = torch.zeros(4, dtype=torch.int32)
    _store_by_hand[(1,)](x, "st.global.b32 [$2], 7;")  # one value from every thread is no race
    assert x.tolist() == [7, 0, 0, 0]
    with pytest.raises(ptxemu.Hazard, match=message):
        _store_by_hand[(1,)](x, text)
