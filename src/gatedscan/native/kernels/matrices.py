"""A and T for a delta rule whose channels decay alike. `portable.kernels.matrices` has the equations."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from gatedscan.native.kernels import inverse, transfers
from gatedscan.native.kernels.blocks import COUNT, LOG2_E, SIZE
from gatedscan.native.kernels.inverse import LEFT, RIGHT, STRIP
from gatedscan.native.kernels.transfers import SWIZZLED, C, K, flipped
from gatedscan.portable.kernels import factors, tiles

_BY_TOKEN = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _tokens(x, stride, count):
    i, j = transfers.indices(C, K, _BY_TOKEN)
    return gl.load(x + (i * stride + j), mask=i < count, other=0.0)


@gluon.jit
def _down(table, ROW: gl.constexpr):
    return gl.load(table + ROW * C + gl.arange(0, C, gl.SliceLayout(1, STRIP)))[:, None]


@gluon.jit
def _across(table, ROW: gl.constexpr, BLOCK: gl.constexpr):
    return gl.load(table + (ROW * C + BLOCK * SIZE) + gl.arange(0, SIZE, gl.SliceLayout(0, STRIP)))[None, :]


@gluon.jit(do_not_specialize=["T", "N", "HV", "group"])
def native_matrices(q, k, g, table, pairs, offsets, q_stride, k_stride, T, N, HV, group):
    place, head, token, count = tiles.chunk(offsets, T, N, HV, C)
    if count <= 0:
        return
    table += place * (factors.ROWS * C)
    queries = _tokens(q + (token * q_stride + head // group * K), q_stride, count)
    keys = _tokens(k + (token * k_stride + head // group * K), k_stride, count)
    queries = gl.allocate_shared_memory(gl.bfloat16, [C, K], SWIZZLED, queries)
    keys = gl.allocate_shared_memory(gl.bfloat16, [C, K], SWIZZLED, keys)
    to_q, to_e = _down(table, factors.Q_NORM), _down(table, factors.K_NORM) * _down(table, factors.BETA)

    readers, erasers = queries.load(LEFT), keys.load(LEFT)
    zeros = gl.zeros([C, SIZE], gl.float32, STRIP)
    qk, kk = (), ()
    for strip in gl.static_range(COUNT):
        weight = _across(table, factors.K_NORM, strip)
        if g is not None:
            gap = _down(table, factors.G_HIGH) - _across(table, factors.G_HIGH, strip)
            gap += _down(table, factors.G_LOW) - _across(table, factors.G_LOW, strip)
            weight *= gl.exp2(gap * LOG2_E)
        earlier = flipped(keys.slice(strip * SIZE, SIZE)).load(RIGHT)
        qk += (mma_v2(readers, earlier, zeros) * weight * to_q,)
        kk += (mma_v2(erasers, earlier, zeros) * weight * to_e,)

    pairs += place * (3 * C * C)
    inverse.store_lower(pairs, qk)
    inverse.store_inverse(pairs + C * C, kk)
