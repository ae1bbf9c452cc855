"""Everything that scales a token's q and k: the L2 norms, beta, and the decay to and from its chunk's edges.

    Q = q exp(G)      E = b k exp(G)      Kd = k exp(G_C - G)      fade = exp(G_C)

A program takes one chunk of one value head, and holds [C, BK] tiles. With a decay for each channel it writes Q, E and
Kd. Otherwise they are multiples of q and k, so it writes only the multipliers, and the scans read q and k unrounded.
"""

import triton
import triton.language as tl

from gatedscan import call
from gatedscan.portable.kernels import decay, tiles

# The rows of a chunk's [ROWS, C] table.
Q_NORM = tl.constexpr(0)  # scale / |q|
K_NORM = tl.constexpr(1)  # 1 / |k|
BETA = tl.constexpr(2)
G_HIGH = tl.constexpr(3)  # This and the rest are written only where channels decay alike.
G_LOW = tl.constexpr(4)
UNTIL = tl.constexpr(5)  # exp(G_C - G)
TO_Q = tl.constexpr(6)  # without `unit`, as is Q
TO_E = tl.constexpr(7)  # without beta
TO_KD = tl.constexpr(8)
ROWS = tl.constexpr(9)

EPSILON = tl.constexpr(call.L2_EPSILON)


@triton.jit
def row(table, place, ROW: tl.constexpr, C: tl.constexpr):
    return tl.load(table + (place * ROWS + ROW) * C + tl.arange(0, C))


@triton.jit
def _inverse_norm(x, stride, count, K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr):
    squares = tl.zeros([C], tl.float32)
    for column in range(0, K, BK):
        tile = tiles.load(x, stride, count, column, K, C, BK).to(tl.float32)
        squares += tl.sum(tile * tile, 1)
    return tl.rsqrt(squares + EPSILON)


@triton.jit(do_not_specialize=["T", "N", "HV", "group"])
def factors(
    q, k, g, b, masks, table, fade, Q, E, Kd, offsets, q_stride, k_stride, power, unit, T, N, HV, group,
    K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr,
    CHANNEL_G: tl.constexpr, CHANNEL_B: tl.constexpr, L2NORM: tl.constexpr,
):  # fmt: skip
    place, head, token, count = tiles.chunk(offsets, T, N, HV, C)
    if count <= 0:
        return
    q += token * q_stride + head // group * K
    k += token * k_stride + head // group * K
    here = token * HV + head
    table += place * (ROWS * C) + tl.arange(0, C)

    q_norm = tl.zeros([C], tl.float32) + power
    k_norm = tl.full([C], 1.0, tl.float32)
    if L2NORM:
        q_norm *= _inverse_norm(q, q_stride, count, K, C, BK)
        k_norm = _inverse_norm(k, k_stride, count, K, C, BK)
    tl.store(table + Q_NORM * C, q_norm * unit)
    tl.store(table + K_NORM * C, k_norm)
    if b is not None and not CHANNEL_B:
        tl.store(table + BETA * C, tiles.load_per_token(b + here, HV, count, C))

    if CHANNEL_G:
        dtype: tl.constexpr = q.dtype.element_ty
        for column in range(0, K, BK):
            gates = decay.load_gates(g + here * K, HV * K, count, column, K, C, BK)
            queries = tiles.load(q, q_stride, count, column, K, C, BK).to(tl.float32) * q_norm[:, None]
            keys = tiles.load(k, k_stride, count, column, K, C, BK).to(tl.float32) * k_norm[:, None]
            since = decay.factor(masks, decay.SINCE, gates, dtype)
            tiles.store(Q + here * K, HV * K, count, column, K, queries * since)
            if b is not None:
                if CHANNEL_B:
                    since *= tiles.load(b + here * K, HV * K, count, column, K, C, BK).to(tl.float32)
                tiles.store(E + here * K, HV * K, count, column, K, keys * since)
            until = decay.factor(masks, decay.UNTIL, gates, dtype)
            tiles.store(Kd + here * K, HV * K, count, column, K, keys * until)
            j = column + tl.arange(0, BK)
            tl.store(fade + place * K + j, tl.exp(tl.sum(gates, 0)), mask=j < K)
    else:
        since = tl.full([C], 1.0, tl.float32)
        until = since
        if g is not None:
            gates = decay.clamped(tiles.load_per_token(g + here, HV, count, C)).to(tl.float64)
            running = tl.cumsum(gates, 0)
            whole = tl.sum(gates, 0)
            high = running.to(tl.float32)
            since = tl.exp(high)
            until = tl.exp((whole - running).to(tl.float32))
            tl.store(table + G_HIGH * C, high)
            tl.store(table + G_LOW * C, (running - high.to(tl.float64)).to(tl.float32))
            tl.store(table + UNTIL * C, until)
            for column in range(0, K, BK):
                j = column + tl.arange(0, BK)
                tl.store(fade + place * K + j, tl.exp(whole.to(tl.float32)), mask=j < K)
        tl.store(table + TO_Q * C, q_norm * since)
        tl.store(table + TO_E * C, k_norm * since)
        tl.store(table + TO_KD * C, k_norm * until)


@triton.jit
def load_fade(fade, place, column, K: tl.constexpr, BK: tl.constexpr):
    j = column + tl.arange(0, BK)
    return tl.load(fade + place * K + j, mask=j < K, other=0.0)
