"""Stores a chunk's two matrices, A and T = (I + L)^-1, from four warps that each hold 16 of their rows.

A matrix comes as four [C, 16] *strips* of columns. The diagonal blocks of L are inverted by substitution in float32, a
column in each thread. With their inverses D, strip I of T's transpose W is then

    W_I = (the identity's strip - the sum over M < I of W_M L_IM^T) D_I^T

with every operand in two halves. Each left operand is the last result, still in registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from gatedscan.native.kernels import transfers
from gatedscan.native.kernels.blocks import CELLS, COUNT, SIZE, joined
from gatedscan.native.kernels.rounding import halves, rounded
from gatedscan.native.kernels.transfers import C, flipped
from gatedscan.portable.kernels.products import fits

STRIP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [COUNT.value, 1], [16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, STRIP.value, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, STRIP.value, 2))

_BY_COLUMN = gl.constexpr(gl.BlockedLayout([1, 16, 1], [2, 1, 16], [2, 1, 2], [2, 1, 0]))
_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _store(square, x):
    i, j = transfers.indices(C, C, _COALESCED)
    gl.store(square + (i * C + j), gl.convert_layout(x, _COALESCED))


@gluon.jit
def store_lower(square, strips):
    """Stores what is on and below the diagonal, and zeros above it."""
    i, j = transfers.indices(C, SIZE, STRIP)
    kept = ()
    for strip in gl.static_range(COUNT):
        kept += (rounded(gl.where(i >= j + strip * SIZE, strips[strip], 0.0)),)
    _store(square, joined(kept))


@gluon.jit
def _in_shared_halves(x):
    high, low = halves(x)
    return (
        gl.allocate_shared_memory(gl.bfloat16, [C, SIZE], CELLS, high),
        gl.allocate_shared_memory(gl.bfloat16, [C, SIZE], CELLS, low),
    )


@gluon.jit
def _substituted(diagonal):
    """The transposed inverse of each block of I + `diagonal`, of which only the part below the diagonal is used."""
    columns = diagonal.reshape([COUNT, SIZE, SIZE]).permute(2, 0, 1).reshape([C, SIZE])
    columns = gl.allocate_shared_memory(gl.float32, [C, SIZE], _PLAIN, columns)
    i = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, _BY_COLUMN)))[None, :][:, :, None]
    j = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, _BY_COLUMN)))[None, :][:, None, :]
    x = gl.where(i == j, 1.0, gl.zeros([COUNT, SIZE, SIZE], gl.float32, _BY_COLUMN))
    for done in gl.static_range(SIZE - 1):
        column = columns.slice(done * COUNT, COUNT).load(gl.SliceLayout(2, _BY_COLUMN))
        row = gl.reduce_or(gl.where(i == done, x.to(gl.int32, bitcast=True), 0), 1).to(gl.float32, bitcast=True)
        x = gl.where(i > done, x - column[:, :, None] * row[:, None, :], x)
    return x.permute(0, 2, 1).reshape([C, SIZE])


@gluon.jit
def _add_product(total, left, right, BLOCK: gl.constexpr, FLIPPED: gl.constexpr):
    high, low = right[0].slice(BLOCK * SIZE, SIZE), right[1].slice(BLOCK * SIZE, SIZE)
    high, low = (flipped(high) if FLIPPED else high).load(RIGHT), (flipped(low) if FLIPPED else low).load(RIGHT)
    left_high = gl.convert_layout(left[0], LEFT, assert_trivial=True)
    left_low = gl.convert_layout(left[1], LEFT, assert_trivial=True)
    return mma_v2(left_high, high, mma_v2(left_low, high, mma_v2(left_high, low, total)))


@gluon.jit
def store_inverse(squares, strips):
    """Stores T in two halves. Only the part of L below the diagonal is used."""
    i, j = transfers.indices(C, SIZE, STRIP)
    diagonal, negated = strips[COUNT - 1], ()
    for strip in gl.static_range(COUNT - 1):
        diagonal = gl.where(i // SIZE == strip, strips[strip], diagonal)
        negated += (_in_shared_halves(-strips[strip]),)
    inverses = _in_shared_halves(_substituted(diagonal))

    found = ()
    for strip in gl.static_range(COUNT):
        rest = gl.where(i == j + strip * SIZE, 1.0, 0.0)
        for before in gl.static_range(strip):
            rest = _add_product(rest, found[before], negated[before], strip, True)
        sound = fits(rest, gl.bfloat16)  # A token's overflow must not reach earlier ones through the zeros of D.
        marks = gl.where(sound, 0.0, float("nan"))
        found += (halves(_add_product(marks, halves(gl.where(sound, rest, 0.0)), inverses, strip, False)),)
    for half in gl.static_range(2):
        _store(squares + half * C * C, flipped(joined([both[half] for both in found])))
