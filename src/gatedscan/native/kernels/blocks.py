"""A chunk as four blocks of 16 tokens, on [K, 16] tiles.

Products this small are a warp's own (`mma.sync`, on Blackwell too). A warp has 16 channels, and every left operand is
the last result, still in registers, so no warp waits for another. The right operands are 16 x 16 *cells* in shared
memory: the masks that sum a block's gates, and the blocks of the pairs' gradients.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from gatedscan.native.kernels import transfers
from gatedscan.native.kernels.rounding import halves, ones_where, rounded, widened
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import decay

SIZE = gl.constexpr(16)
COUNT = gl.constexpr(C.value // SIZE.value)
LEVELS = gl.constexpr(SIZE.value.bit_length() - 1)
TILE = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [K.value // 16, 1], [16, 8]))

_LEFT = gl.constexpr(gl.DotOperandLayout(0, TILE.value, 2))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, TILE.value, 2))
CELLS = gl.constexpr(gl.SwizzledSharedLayout(8, 4, 2, [1, 0]))
_FIRST_PAIRS = gl.constexpr(decay.LEVEL.value + LEVELS.value)  # Among the masks, they follow the spans'.
LOG2_E = gl.constexpr(math.log2(math.e))


@gluon.jit
def masks(CELL_COUNT: gl.constexpr):
    """A cell for each span, and then for each level's pairs."""
    row, t = transfers.indices(CELL_COUNT * SIZE, SIZE, gl.BlockedLayout([1, 8], [16, 2], [gl.num_warps(), 1], [1, 0]))
    i, which = row % SIZE, row // SIZE
    of_level = decay.at_level(i, t, gl.maximum(which - _FIRST_PAIRS, 0))
    found = ones_where(gl.where(which < _FIRST_PAIRS, decay.in_span(i, t, which), of_level))
    return gl.allocate_shared_memory(gl.bfloat16, found.shape, CELLS, found)


@gluon.jit
def room():
    """For the gates in two halves, the masks, and the pairs' gradients."""
    pairs = gl.allocate_shared_memory(gl.bfloat16, [COUNT * C, SIZE], CELLS)
    return transfers.room([C, K]), transfers.room([C, K]), masks(16), pairs


@gluon.jit
def store_gates(work, gates):
    high, low = halves(decay.clamped(gates.to(gl.float32)) * LOG2_E)
    work[0].store(high)
    work[1].store(low)


@gluon.jit
def store_pairs(work, square):
    work[3].store(square.reshape([COUNT, SIZE, COUNT, SIZE]).permute(0, 2, 1, 3).reshape([COUNT * C, SIZE]))


@gluon.jit
def cut(x):
    """A [K, C] tile's blocks."""
    even, odd = gl.split(x.reshape([K, 2, 2, SIZE]).permute(0, 3, 1, 2))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return _tiled(first), _tiled(second), _tiled(third), _tiled(fourth)


@gluon.jit
def _tiled(x):
    return gl.convert_layout(x, TILE)


@gluon.jit
def joined(blocks):
    """Four blocks side by side."""
    x = gl.join(gl.join(blocks[0], blocks[2]), gl.join(blocks[1], blocks[3]))
    return x.permute(0, 2, 3, 1).reshape([x.shape[0], C])


@gluon.jit
def load(buffer, BLOCK: gl.constexpr):
    """From a [C, K] buffer, or from a row of one number a token."""
    if len(buffer.shape) == 2:
        found = widened(flipped(buffer.slice(BLOCK * SIZE, SIZE)).load(TILE))
    else:
        found = buffer.slice(BLOCK * SIZE, SIZE).load(gl.SliceLayout(0, TILE))[None, :]
    return found


@gluon.jit
def tokens():
    return gl.arange(0, SIZE, gl.SliceLayout(0, TILE))[None, :]


@gluon.jit
def zeros():
    return gl.zeros([K, SIZE], gl.float32, TILE)


@gluon.jit
def operand(x):
    return gl.convert_layout(x if x.dtype == gl.bfloat16 else rounded(x), _LEFT, assert_trivial=True)


@gluon.jit
def as_tile(operand):
    return widened(gl.convert_layout(operand, TILE, assert_trivial=True))


@gluon.jit
def _cell(cells, INDEX: gl.constexpr, FLIPPED: gl.constexpr):
    cell = cells.slice(INDEX * SIZE, SIZE)
    return (flipped(cell) if FLIPPED else cell).load(_RIGHT)


@gluon.jit
def pairs(work, ROW: gl.constexpr, COLUMN: gl.constexpr, FLIPPED: gl.constexpr):
    return _cell(work[3], ROW * COUNT + COLUMN, FLIPPED)


@gluon.jit
def level_mask(work, LEVEL: gl.constexpr):
    return _cell(work[2], _FIRST_PAIRS + LEVEL, False)


@gluon.jit
def gates(work, BLOCK: gl.constexpr):
    high, low = work[0].slice(BLOCK * SIZE, SIZE), work[1].slice(BLOCK * SIZE, SIZE)
    return flipped(high).load(_LEFT), flipped(low).load(_LEFT)


@gluon.jit
def sums(work, block_gates, SPAN: gl.constexpr):
    """The logarithm, to base 2, of each token's factor. SINCE and UNTIL end at the block's edges."""
    mask = _cell(work[2], SPAN, True)
    return mma_v2(block_gates[0], mask, mma_v2(block_gates[1], mask, zeros()))


@gluon.jit
def spread(work, d_g, d_sum, SPAN: gl.constexpr):
    """Adds the gradient of each token's sum of gates to those gates. The long spans hold most of it, in two halves."""
    mask = _cell(work[2], SPAN, False)
    if SPAN < decay.LEVEL:
        d_sum, low = halves(d_sum)
        d_g = mma_v2(operand(low), mask, d_g)
    return mma_v2(operand(d_sum), mask, d_g)
