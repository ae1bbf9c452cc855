"""The sums over value channels that both chunk stages start from.

Pointers are to the chunk's first token, or to its states, which are [HALVES, V, K]. dR is None where nothing is erased.
"""

import triton
import triton.language as tl

from gatedscan.portable.kernels import tiles
from gatedscan.portable.kernels.products import dot


@triton.jit
def through_pairs(d_output, U, dR, U_stride, stride, count, V: tl.constexpr, C: tl.constexpr, BV: tl.constexpr):
    """dA = dO U^T and dL = -dR U^T, unmasked."""
    d_a = tl.zeros([C, C], tl.float32)
    d_l = tl.zeros([C, C], tl.float32)
    for column in range(0, V, BV):
        u = tl.trans(tiles.load(U, U_stride, count, column, V, C, BV))
        d_a = dot(tiles.load(d_output, stride, count, column, V, C, BV), u, d_a)
        if dR is not None:
            d_l = dot(tiles.load(dR, stride, count, column, V, C, BV), u, d_l)
    return d_a, -d_l


@triton.jit
def through_writes(v, w, beta, dR, dv, dw, v_stride, stride, count, V: tl.constexpr, C: tl.constexpr, BV: tl.constexpr):
    """Stores dv = w dR and dw = v dR. Where beta is the write gate, returns dw summed over the channels instead."""
    d_beta = tl.zeros([C], tl.float32)
    for column in range(0, V, BV):
        d_r = tiles.load(dR, stride, count, column, V, C, BV).to(tl.float32)
        d_write = d_r * tiles.load(v, v_stride, count, column, V, C, BV).to(tl.float32)
        if w is None:
            d_beta += tl.sum(d_write, 1)
            d_r *= beta[:, None]
        else:
            tiles.store(dw, stride, count, column, V, d_write)
            d_r *= tiles.load(w, stride, count, column, V, C, BV).to(tl.float32)
        tiles.store(dv, stride, count, column, V, d_r)
    return d_beta


@triton.jit
def through_states(
    d_output, U, dR, state, d_state, U_stride, stride, count, key_column,
    K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    HALVES: tl.constexpr, DECAYS: tl.constexpr,
):  # fmt: skip
    """For BK key channels: dQ = dO S^T, dE = -dR S^T, dKd = U dS^T, and d(fade), the sum of S dS over the values."""
    d_q = tl.zeros([C, BK], tl.float32)
    d_e = tl.zeros([C, BK], tl.float32)
    d_k = tl.zeros([C, BK], tl.float32)
    d_fade = tl.zeros([BK], tl.float32)
    for column in range(0, V, BV):
        before = tiles.load(state + column * K, K, V - column, key_column, K, BV, BK)
        d_after = tiles.load(d_state + column * K, K, V - column, key_column, K, BV, BK)
        d_q = dot(tiles.load(d_output, stride, count, column, V, C, BV), before, d_q)
        d_k = dot(tiles.load(U, U_stride, count, column, V, C, BV), d_after, d_k)
        if dR is not None:
            d_e = dot(tiles.load(dR, stride, count, column, V, C, BV), before, d_e)
        if DECAYS:
            before, d_after = before.to(tl.float32), d_after.to(tl.float32)
            if HALVES == 2:
                before += tiles.load(state + (V + column) * K, K, V - column, key_column, K, BV, BK).to(tl.float32)
                d_after += tiles.load(d_state + (V + column) * K, K, V - column, key_column, K, BV, BK).to(tl.float32)
            d_fade += tl.sum(before * d_after, 0)
    return d_q, -d_e, d_k, d_fade
