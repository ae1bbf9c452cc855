"""Small Gluon kernels that use the tensor cores of either architecture, and calls that run them on any device."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

SWIZZLED = gl.NVMMASharedLayout(128, 16)


def randn(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def relative_error(got, wanted):
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).nan_to_num(torch.inf).item()


@gluon.constexpr_function
def placed(rows, columns):
    return blackwell.TensorMemoryLayout((rows, columns), col_stride=1)


@gluon.constexpr_function
def result_layout(rows, columns, warps, arch, shape="32x32b", bits=16):
    if arch == 100:
        return blackwell.get_tmem_reg_layout(gl.float32, (rows, columns), placed(rows, columns), warps, shape)
    down = min(warps, rows // 16)
    return gl.NVMMADistributedLayout([3, 0], [down, warps // down], [16, columns * down // warps, 256 // bits])


@gluon.jit
def offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return rows[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def new_barrier():
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    return barrier


@gluon.jit
def _product(A, B, out, ARCH: gl.constexpr, LEFT: gl.constexpr, B_MAJOR: gl.constexpr, SHAPE: gl.constexpr):
    left = gl.allocate_shared_memory(A.dtype, A.block_shape, A.layout)
    right = gl.allocate_shared_memory(B.dtype, B.block_shape, B.layout)
    barrier = new_barrier()
    mbarrier.expect(barrier, A.block_type.nbytes + B.block_type.nbytes)
    tma.async_copy_global_to_shared(A, [0, 0], barrier, left)
    tma.async_copy_global_to_shared(B, [0, 0], barrier, right)
    mbarrier.wait(barrier, 0)
    a = left.permute((1, 0)) if LEFT == "transposed" else left
    b = right.permute((1, 0)) if B_MAJOR == "K" else right
    M: gl.constexpr = a.shape[0]
    K: gl.constexpr = a.shape[1]
    N: gl.constexpr = b.shape[1]
    layout: gl.constexpr = result_layout(M, N, gl.num_warps(), ARCH, SHAPE, A.dtype.primitive_bitwidth)
    if ARCH == 100:
        if LEFT == "registers":
            held = a.load(result_layout(M, K, gl.num_warps(), ARCH, SHAPE))
            a = blackwell.allocate_tensor_memory(A.dtype, [M, K], placed(M, K), held)
        total = blackwell.allocate_tensor_memory(gl.float32, [M, N], placed(M, N))
        gl.thread_barrier()
        blackwell.tcgen05_mma(a, b, total, use_acc=False)
        blackwell.tcgen05_commit(barrier)
        mbarrier.wait(barrier, 1)
        result = total.load(layout)
    else:
        if LEFT == "registers":
            a = a.load(gl.DotOperandLayout(0, layout, 32 // A.dtype.primitive_bitwidth))
        result = hopper.warpgroup_mma(a, b, gl.zeros([M, N], gl.float32, layout), use_acc=False)
    mbarrier.invalidate(barrier)
    gl.store(out + offsets(M, N, layout), result)


def product(a, b, arch, left="shared", b_major="N", shape="32x32b", swizzle=128, warps=4):
    """a @ b in one MMA. The left operand is "shared", "transposed" there, or passes through "registers"."""
    out = a.new_zeros(a.shape[0], b.shape[1], dtype=torch.float32)
    layout = gl.NVMMASharedLayout(swizzle, a.element_size() * 8)
    stored = (a.T if left == "transposed" else a).contiguous(), (b.T if b_major == "K" else b).contiguous()
    descriptors = [TensorDescriptor.from_tensor(each, list(each.shape), layout) for each in stored]
    _product[(1,)](*descriptors, out, arch, left, b_major, shape, num_warps=warps)
    return out


@gluon.jit
def _fence(WHEN: gl.constexpr):
    gl.inline_asm_elementwise("tcgen05.fence::" + WHEN + "; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _hand_over():
    """A barrier with the fences that the ISA asks for. `_product` does without them, as Triton's own code does."""
    _fence("before_thread_sync")
    gl.thread_barrier()
    _fence("after_thread_sync")


@gluon.jit
def _scan(X, Y, final, steps, ARCH: gl.constexpr):
    layout: gl.constexpr = result_layout(64, 64, 4, ARCH, "16x256b")
    tiles = gl.allocate_shared_memory(X.dtype, [2, 64, 64], X.layout)
    rounded = gl.allocate_shared_memory(X.dtype, [64, 64], X.layout)
    outgoing = gl.allocate_shared_memory(X.dtype, [64, 64], X.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(2):
        mbarrier.init(arrived.index(i), count=1)
    finished = new_barrier()
    if ARCH == 100:
        first = blackwell.allocate_tensor_memory(gl.float32, [64, 64], placed(64, 64))
        second = blackwell.allocate_tensor_memory(gl.float32, [64, 64], placed(64, 64))
    row = gl.program_id(0) * steps * 64
    mbarrier.expect(arrived.index(0), 8192)
    tma.async_copy_global_to_shared(X, [row, 0], arrived.index(0), tiles.index(0))
    state = gl.full([64, 64], 0.125, gl.float32, layout)
    for step in range(steps):
        stage = step & 1
        more = step + 1 < steps
        mbarrier.expect(arrived.index(stage ^ 1), 8192, more)
        tma.async_copy_global_to_shared(X, [row + 64, 0], arrived.index(stage ^ 1), tiles.index(stage ^ 1), more)
        mbarrier.wait(arrived.index(stage), step >> 1 & 1)
        x = tiles.index(stage)
        rounded.store(state.to(X.dtype))
        fence_async_shared()
        gl.thread_barrier()
        if ARCH == 100:
            _hand_over()
            blackwell.tcgen05_mma(x, rounded, first, use_acc=False)
            second.store(state * 0.5)
            _hand_over()
            blackwell.tcgen05_mma(x.permute((1, 0)), x, second)
            blackwell.tcgen05_commit(finished)
            mbarrier.wait(finished, stage)
            _fence("after_thread_sync")
            y, state = first.load(layout), second.load(layout)
        else:
            y = hopper.warpgroup_mma(x, rounded, state, use_acc=False, is_async=True)
            total = hopper.warpgroup_mma(x.permute((1, 0)), x, state * 0.5, is_async=True)
            y, state = hopper.warpgroup_mma_wait(0, deps=[y, total])
        tma.store_wait(0)
        gl.thread_barrier()
        outgoing.store(y.to(X.dtype))
        fence_async_shared()
        tma.async_copy_shared_to_global(Y, [row, 0], outgoing)
        row += 64
    tma.store_wait(0)
    outgoing._keep_alive()
    if ARCH == 100:
        _hand_over()
    for i in gl.static_range(2):
        mbarrier.invalidate(arrived.index(i))
    mbarrier.invalidate(finished)
    gl.store(final + gl.program_id(0) * 4096 + offsets(64, 64, layout), state)


def scan(x, arch):
    """A pipelined recurrence over x [programs, steps, 64, 64]: y = x @ state, then state = state / 2 + x.T @ x."""
    y, final = torch.zeros_like(x), x.new_zeros(len(x), 64, 64, dtype=torch.float32)
    descriptors = [TensorDescriptor.from_tensor(each.view(-1, 64), [64, 64], SWIZZLED) for each in (x, y)]
    _scan[(len(x),)](*descriptors, final, x.shape[1], arch)
    return y, final


def scan_reference(x):
    state, ys = torch.full((len(x), 64, 64), 0.125, dtype=torch.float64), []
    for tile in x.double().unbind(1):
        ys.append(tile @ state)
        state = state / 2 + tile.mT @ tile
    return torch.stack(ys, 1), state
