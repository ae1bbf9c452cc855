"""Kernels that real compilers made for sm_100a. Nothing here runs them."""

import re

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell, hopper

from kernelvet.ptx import lint

FULL = pytest.mark.full


@triton.jit
def matmul(a, b, c, size, M: tl.constexpr, N: tl.constexpr):
    if tl.program_id(0) * M >= size:
        return
    rows, columns, inner = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N), tl.arange(0, 64)
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, size, 64):
        left = tl.load(a + rows[:, None] * size + k + inner[None, :])
        total = tl.dot(left, tl.load(b + (k + inner[:, None]) * size + columns[None, :]), total)
    tl.store(c + rows[:, None] * size + columns[None, :], total.to(c.dtype.element_ty))


@triton.jit
def persistent_matmul(a, b, c, size, SPECIALISE: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [size, size], [size, 1], [128, 64])
    right = tl.make_tensor_descriptor(b, [size, size], [size, 1], [128, 64])
    out = tl.make_tensor_descriptor(c, [size, size], [size, 1], [128, 128])
    side = size // 128
    for tile in tl.range(tl.program_id(0), side * side, 148, flatten=True, warp_specialize=SPECIALISE):
        row, column = tile % side * 128, tile // side * 128
        total = tl.zeros((128, 128), tl.float32)
        for k in range(tl.cdiv(size, 64)):
            total = tl.dot(left.load([row, k * 64]), right.load([column, k * 64]).T, total)
        out.store([row, column], total.to(c.dtype.element_ty))


@triton.jit
def attention(a, b, c, size, SPECIALISE: tl.constexpr):
    queries = tl.make_tensor_descriptor(a, [size, 64], [64, 1], [128, 64])
    keys = tl.make_tensor_descriptor(b, [size, 64], [64, 1], [64, 64])
    values = tl.make_tensor_descriptor(c, [size, 64], [64, 1], [64, 64])
    query = queries.load([tl.program_id(0) * 128, 0])
    top, total = tl.full([128], -1e30, tl.float32), tl.zeros([128, 64], tl.float32)
    for start in tl.range(0, size, 64, warp_specialize=SPECIALISE):
        scores = tl.dot(query, keys.load([start, 0]).T)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None]).to(query.dtype)
        total = tl.dot(weights, values.load([start, 0]), total * tl.exp2(top - higher)[:, None])
        top = higher
    queries.store([tl.program_id(0) * 128, 0], total.to(query.dtype))


@gluon.jit
def square(a, b, c, size, OMIT: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 64], [32, 1], [4, 1], [0, 1])
    rows, columns = gl.arange(0, 128, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    at = rows[:, None] * 64 + columns[None, :]
    tile = gl.allocate_shared_memory(gl.bfloat16, [128, 64], gl.NVMMASharedLayout(128, 16, 2))
    done = gl.allocate_shared_memory(gl.int64, [1], hopper.mbarrier.MBarrierLayout())
    total = blackwell.allocate_tensor_memory(gl.float32, [128, 64], blackwell.TensorMemoryLayout((128, 64), 1))
    if OMIT != "init":
        hopper.mbarrier.init(done, count=1)
    tile.store(gl.load(a + at))
    hopper.fence_async_shared()
    blackwell.tcgen05_mma(tile, tile.slice(0, 64), total, use_acc=False)
    if OMIT != "commit":
        blackwell.tcgen05_commit(done)
    if OMIT != "wait":
        hopper.mbarrier.wait(done, 0)
    gl.store(c + at, total.load(layout).to(gl.bfloat16))


@gluon.jit
def hoard(a, b, c, size):
    layout: gl.constexpr = gl.BlockedLayout([1, 64], [32, 1], [4, 1], [0, 1])
    rows, columns = gl.arange(0, 128, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    at = rows[:, None] * 64 + columns[None, :]
    wide = blackwell.allocate_tensor_memory(gl.float32, [128, 512], blackwell.TensorMemoryLayout((128, 64), 1))
    more = blackwell.allocate_tensor_memory(gl.float32, [128, 64], blackwell.TensorMemoryLayout((128, 64), 1))
    wide.slice(0, 64).store(gl.load(a + at))
    more.store(gl.load(b + at))
    gl.store(c + at, wide.slice(0, 64).load(layout) + more.load(layout))


def compiled(kernel, dtype="bf16", warps=4, stages=3, **constants):
    signature = {**dict.fromkeys("abc", f"*{dtype}"), "size": "i32", **dict.fromkeys(constants, "constexpr")}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(4)}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 100, 32), {"num_warps": warps, "num_stages": stages})


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (matmul, {"M": 128, "N": 64}),
        (attention, {"SPECIALISE": True, "stages": 2}),
        pytest.param(attention, {"SPECIALISE": False}, marks=FULL),
        pytest.param(persistent_matmul, {"SPECIALISE": True}, marks=FULL),
        pytest.param(persistent_matmul, {"SPECIALISE": False}, marks=FULL),
        pytest.param(matmul, {"M": 64, "N": 16, "stages": 1}, marks=FULL),
        pytest.param(matmul, {"M": 256, "N": 256, "warps": 8}, marks=FULL),
        pytest.param(matmul, {"M": 64, "N": 64, "dtype": "fp32", "warps": 8}, marks=FULL),
        pytest.param(matmul, {"M": 128, "N": 128, "dtype": "fp8e4nv"}, marks=FULL),
    ],
)
def test_tritons_own_products_pass(kernel, options):
    built = compiled(kernel, **options)
    assert "tcgen05.mma" in built.asm["ptx"]
    assert lint(built.asm["ptx"], built.metadata.shared) == []


@pytest.mark.parametrize(
    ("removed", "rule"),
    [
        ("tcgen05.dealloc", "alloc-leak"),
        ("tcgen05.commit", "mma-commit"),
        ("mbarrier.try_wait", "mma-wait"),
        ("mbarrier.init", "mbarrier-init"),
        ("tcgen05.wait::st", "st-wait"),
    ],
)
def test_a_pipelined_matmul_fails_without_any_of_its_steps(removed, rule):
    ptx = re.sub(rf".*{removed}.*", "", compiled(matmul, M=128, N=64).asm["ptx"])
    assert {violation.rule for violation in lint(ptx)} == {rule}


@pytest.mark.parametrize(
    ("omitted", "rules"),
    [
        ("nothing", []),
        ("init", ["mbarrier-init"]),
        ("commit", ["mma-commit"]),
        ("wait", ["mma-wait"]),
    ],
)
def test_gluon_leaves_each_step_to_the_author(omitted, rules):
    violations = lint(compiled(square, OMIT=omitted).asm["ptx"])
    assert [violation.rule for violation in violations] == rules
    assert all(violation.source.startswith("test_compiled.py:") for violation in violations)


def test_an_operand_that_is_stored_needs_its_fence():
    """The fence is cut from the PTX, because a newer Triton adds one where the author has not."""
    ptx = re.sub(r"fence.proxy.*", "", compiled(square, OMIT="nothing").asm["ptx"])
    assert [violation.rule for violation in lint(ptx)] == ["proxy-fence"]


def test_too_many_columns_compile_to_a_trap():
    assert [violation.rule for violation in lint(compiled(hoard, "fp32").asm["ptx"])] == ["alloc-total"]
