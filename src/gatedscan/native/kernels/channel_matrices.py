"""Under a decay for each channel: all that `factors` and `matrices` of the portable kernels make, in one pass.

A program takes one chunk of one value head, 32 channels at a time. Each of four warps has a block of 16 tokens, and
holds its [16, 32] tiles as `mma.sync` wants them. The order of the channels is free, so they are relabelled to let
each thread load and store 16 bytes at once.

Pairs within a block go by levels (see `portable.kernels.decay`), and one product serves both matrices: with e for the
later token's row and q for its column, L is below the diagonal and A's transpose above. For pairs of two blocks, q and
e are decayed back a block at a time, and meet each block's keys on the way. At the chunk's start they are Q and E.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from gatedscan.native.kernels import blocks, inverse, transfers
from gatedscan.native.kernels.blocks import COUNT, LEVELS, LOG2_E, SIZE
from gatedscan.native.kernels.inverse import LEFT, RIGHT, STRIP
from gatedscan.native.kernels.rounding import halves, rounded, widened
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import decay, factors, tiles

_WIDTH = gl.constexpr(32)
_IN_MEMORY = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 8, 4], [4, 1, 1], [2, 1, 0]))
_GATES_IN_MEMORY = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 1], [0, 0, 2], [0, 1, 0], [0, 8, 0]],
        lane_bases=[[0, 2, 0], [0, 4, 0], [0, 0, 4], [0, 0, 8], [0, 0, 16]],
        warp_bases=[[1, 0, 0], [2, 0, 0]],
        block_bases=[],
        shape=[COUNT.value, SIZE.value, _WIDTH.value],
    )
)
_BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [COUNT.value, 1, 1], [1, 16, 8]))
_BLOCKS_LEFT = gl.constexpr(gl.DotOperandLayout(0, _BLOCKS.value, 2))
_BLOCKS_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _BLOCKS.value, 2))
_BY_TOKEN = gl.constexpr(gl.SliceLayout(1, STRIP.value))
_SHARED_KEYS = gl.constexpr(gl.SwizzledSharedLayout(8, 2, 4, [1, 0]))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _indices(WIDTH: gl.constexpr, layout: gl.constexpr):
    """For [COUNT, SIZE, WIDTH]."""
    block = gl.arange(0, COUNT, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    row = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    return block, row, gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]


@gluon.jit
def _pointers(x, stride, count, layout: gl.constexpr):
    block, row, column = _indices(_WIDTH, layout)
    return x + ((block * SIZE + row) * stride + column), block * SIZE + row < count


@gluon.jit
def _load(x, stride, count, layout: gl.constexpr):
    pointers, mask = _pointers(x, stride, count, layout)
    return gl.load(pointers, mask=mask, other=0.0)


@gluon.jit
def _relabelled(x, layout: gl.constexpr):
    """Channel 4 a + b becomes column 8 b + a, which moves nothing between threads."""
    x = x.reshape([COUNT, SIZE, 8, 4]).permute(0, 1, 3, 2).reshape([COUNT, SIZE, _WIDTH])
    return gl.convert_layout(x, layout, assert_trivial=True)


@gluon.jit
def _store(x, stride, count, tile):
    """Takes a [C, _WIDTH] tile of relabelled channels."""
    tile = tile.reshape([COUNT, SIZE, 4, 8]).permute(0, 1, 3, 2).reshape([COUNT, SIZE, _WIDTH])
    pointers, mask = _pointers(x, stride, count, _IN_MEMORY)
    gl.store(pointers, rounded(gl.convert_layout(tile, _IN_MEMORY, assert_trivial=True)), mask=mask)


@gluon.jit
def _store_fade(fade, shared_fades):
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [COUNT], [0])
    whole = 1.0
    for block in gl.static_range(COUNT):
        whole *= shared_fades.slice(block * _WIDTH, _WIDTH).load(ONE_EACH)
    label = gl.arange(0, _WIDTH, ONE_EACH)
    gl.store(fade + (label % 8 * 4 + label // 8), whole)


@gluon.jit
def _stacked(x):
    """Blocks as the rows of one tile."""
    return gl.convert_layout(x.reshape([C, x.shape[2]]), STRIP, assert_trivial=True)


@gluon.jit
def _inverse_norm(x, stride, count):
    squares = gl.zeros([COUNT, SIZE, _WIDTH], gl.float32, _IN_MEMORY)
    for column in gl.static_range(0, K, _WIDTH):
        tile = widened(_load(x + column, stride, count, _IN_MEMORY))
        squares += tile * tile
    return gl.rsqrt(gl.sum(_stacked(_relabelled(squares, _BLOCKS)), 1) + factors.EPSILON)


@gluon.jit
def _inputs(sources, column, count):
    q, k, g, b, q_stride, k_stride, stride = sources
    count = gl.where(column < K, count, 0)
    keys = _load(k + column, k_stride, count, _IN_MEMORY)
    erase = keys if b is None else _load(b + column, stride, count, _IN_MEMORY)
    return (
        _load(q + column, q_stride, count, _IN_MEMORY),
        keys,
        _load(g + column, stride, count, _GATES_IN_MEMORY),
        erase,
    )


@gluon.jit
def _factor(masks, gates, SPAN: gl.constexpr):
    """Each token's factor. SINCE and UNTIL end at the block's edges."""
    mask = masks.slice(SPAN * SIZE, SIZE).load(gl.SliceLayout(0, _BLOCKS_LEFT))
    mask = gl.expand_dims(mask, 0).broadcast_to([COUNT, SIZE, SIZE])
    zeros = gl.zeros([COUNT, SIZE, _WIDTH], gl.float32, _BLOCKS)
    return gl.exp2(mma_v2(mask, gates[0], mma_v2(mask, gates[1], zeros)))


@gluon.jit
def _add_levels(within, masks, gates, q, e, k):
    _, i, j = _indices(SIZE, _BLOCKS)
    for level in gl.static_range(LEVELS):
        factor, late = _factor(masks, gates, decay.LEVEL + level), decay.is_late(i, level)
        columns = rounded(gl.where(late, q, k) * factor)
        rows = columns if e is None else rounded(gl.where(late, e, k) * factor)
        rows = gl.convert_layout(rows, _BLOCKS_LEFT, assert_trivial=True)
        columns = gl.convert_layout(columns.permute(0, 2, 1), _BLOCKS_RIGHT, assert_trivial=True)
        within = gl.where(decay.at_level(i, j, level), mma_v2(rows, columns, within), within)
    return within


@gluon.jit
def _strips(between, within, row_weight, column_weights):
    """`between` has the strips that lie below the diagonal blocks, the last first."""
    block = gl.arange(0, C, _BY_TOKEN)[:, None] // SIZE
    strips = ()
    for strip in gl.static_range(COUNT):
        x = gl.where(block > strip, between[COUNT - 2 - strip], within) if strip < COUNT - 1 else within
        column_weight = column_weights.slice(strip * SIZE, SIZE).load(gl.SliceLayout(0, STRIP))
        strips += (x * row_weight[:, None] * column_weight[None, :],)
    return strips


@gluon.jit(do_not_specialize=["T", "N", "HV", "group"])
def native_channel_matrices(
    q, k, g, b, table, fade, Q, E, Kd, pairs, offsets, q_stride, k_stride, power, unit, T, N, HV, group,
    CHANNEL_B: gl.constexpr, ERASE: gl.constexpr, L2NORM: gl.constexpr, PLANES: gl.constexpr,
):  # fmt: skip
    """Without `pairs`, it makes no matrices."""
    place, head, token, count = tiles.chunk(offsets, T, N, HV, C)
    if count <= 0:
        return
    q += token * q_stride + head // group * K
    k += token * k_stride + head // group * K
    here = token * HV + head
    sources = (q, k, g + here * K, b + here * K if CHANNEL_B else None, q_stride, k_stride, HV * K)
    following = _inputs(sources, 0, count)

    t = gl.arange(0, C, _BY_TOKEN)
    q_norm = gl.zeros([C], gl.float32, _BY_TOKEN) + power
    k_norm = gl.full([C], 1.0, gl.float32, _BY_TOKEN)
    if L2NORM:
        q_norm *= _inverse_norm(q, q_stride, count)
        k_norm = _inverse_norm(k, k_stride, count)
    table += place * (factors.ROWS * C) + t
    gl.store(table + factors.Q_NORM * C, q_norm * unit)
    gl.store(table + factors.K_NORM * C, k_norm)
    to_e = k_norm
    if ERASE and not CHANNEL_B:
        beta = gl.load(b + here + t * HV, mask=t < count, other=0.0).to(gl.float32)
        gl.store(table + factors.BETA * C, beta)
        to_e *= beta

    masks = blocks.masks(8)
    shared_keys = gl.allocate_shared_memory(gl.bfloat16, [C, _WIDTH], _SHARED_KEYS)
    shared_fades = gl.allocate_shared_memory(gl.float32, [COUNT * _WIDTH], _FLAT)
    block = t[:, None] // SIZE
    within = gl.zeros([COUNT, SIZE, SIZE], gl.float32, _BLOCKS)
    diagonal = gl.zeros([C], gl.float32, _BY_TOKEN)
    zeros = gl.zeros([C, SIZE], gl.float32, STRIP)
    qk, kk = (zeros, zeros, zeros), (zeros, zeros, zeros)
    for column in tl.range(0, K, _WIDTH):
        queries, keys, gates, erase = following
        queries, keys = _relabelled(widened(queries), _BLOCKS), _relabelled(widened(keys), _BLOCKS)
        erasers = keys * _relabelled(widened(erase), _BLOCKS) if CHANNEL_B else keys
        gates = _relabelled(decay.clamped(gates.to(gl.float32)) * LOG2_E, _BLOCKS_RIGHT)
        block_sums = gl.sum(gates, 1).reshape([COUNT * _WIDTH])
        gates = halves(gates)
        if pairs is not None:
            within = _add_levels(within, masks, gates, queries, erasers if ERASE else None, keys)
            diagonal += gl.sum(_stacked(queries * keys), 1)
        since = _factor(masks, gates, decay.SINCE)
        queries, erasers = _stacked(queries * since), _stacked(erasers * since)
        keys = _stacked(keys * _factor(masks, gates, decay.UNTIL))
        following = _inputs(sources, column + _WIDTH, count)

        shared_fades.store(gl.exp2(block_sums))
        if pairs is not None:
            shared_keys.store(rounded(keys))
        until, next_qk, next_kk = 1.0, (), ()
        for other in gl.static_range(COUNT - 1, -1, -1):
            block_fade = shared_fades.slice(other * _WIDTH, _WIDTH).load(gl.SliceLayout(0, STRIP))[None, :]
            if other > 0:
                until *= gl.where(block < other, block_fade, 1.0)
            if other < COUNT - 1:
                if pairs is not None:
                    earlier = flipped(shared_keys.slice(other * SIZE, SIZE)).load(RIGHT)
                    next_qk += (mma_v2(gl.convert_layout(rounded(queries), LEFT), earlier, qk[len(next_qk)]),)
                    if ERASE:
                        next_kk += (mma_v2(gl.convert_layout(rounded(erasers), LEFT), earlier, kk[len(next_kk)]),)
                passed = gl.where(block > other, block_fade, 1.0)
                queries, erasers = queries * passed, erasers * passed
        if pairs is not None:
            qk = next_qk
            if ERASE:
                kk = next_kk

        _store(Q + (here * K + column), HV * K, count, queries * q_norm[:, None])
        if ERASE:
            _store(E + (here * K + column), HV * K, count, erasers * k_norm[:, None])
        _store(Kd + (here * K + column), HV * K, count, keys * until * k_norm[:, None])
        _store_fade(fade + (place * K + column), shared_fades)

    if pairs is not None:
        pairs += place * (PLANES * C * C)
        k_norms = gl.allocate_shared_memory(gl.float32, [C], _FLAT, k_norm)
        i, j = transfers.indices(C, SIZE, STRIP)
        own = _stacked(gl.convert_layout(within.permute(0, 2, 1), _BLOCKS) if ERASE else within)
        own = gl.where(i % SIZE == j, diagonal[:, None], own)
        inverse.store_lower(pairs, _strips(qk, own, q_norm * unit, k_norms))
        if ERASE:
            inverse.store_inverse(pairs + C * C, _strips(kk, _stacked(within), to_e, k_norms))
