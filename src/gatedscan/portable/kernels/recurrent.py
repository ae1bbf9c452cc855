"""Decoding: the recurrence as it is written, in float32.

    S = exp(g) S        u = w v - S^T (b k)        S = S + k u^T        o = S^T q

A program takes BV value channels of one head of one sequence, and holds their [BV, BK] state, with all of K in BK.
"""

import triton
import triton.language as tl

from gatedscan.portable.kernels import tiles
from gatedscan.portable.kernels.factors import EPSILON
from gatedscan.portable.kernels.scans import value_block


@triton.jit
def _vector(base, j, WIDTH: tl.constexpr):
    return tl.load(base + j, mask=j < WIDTH, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["T", "HV", "group"])
def recurrent(
    q, k, v, g, b, w, initial, final, output, offsets, q_stride, k_stride, v_stride, scale, T, HV, group,
    K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    CHANNEL_G: tl.constexpr, CHANNEL_B: tl.constexpr, L2NORM: tl.constexpr, V_FIRST: tl.constexpr,
):  # fmt: skip
    index, n, head, column = value_block(HV, V, BV)
    start, length, _ = tiles.sequence(n, offsets, T, 1)
    i = column + tl.arange(0, BV)
    j = tl.arange(0, BK)
    state = tiles.load_state(initial, index, column, K, V, BK, BV, V_FIRST)
    for step in tl.range(length, num_stages=2):  # Or a token's loads would wait for one another.
        token = start + step
        here = token * HV + head
        query = _vector(q + token * q_stride + head // group * K, j, K)
        key = _vector(k + token * k_stride + head // group * K, j, K)
        u = _vector(v + token * v_stride + head * V, i, V)
        if L2NORM:
            query *= tl.rsqrt(tl.sum(query * query, 0) + EPSILON)
            key *= tl.rsqrt(tl.sum(key * key, 0) + EPSILON)
        if CHANNEL_G:
            state *= tl.exp(_vector(g + here * K, j, K))[None, :]
        elif g is not None:
            state *= tl.exp(tl.load(g + here).to(tl.float32))
        if CHANNEL_B:
            u = u * _vector(w + here * V, i, V) - tl.sum(state * (key * _vector(b + here * K, j, K))[None, :], 1)
        elif b is not None:
            u = (u - tl.sum(state * key[None, :], 1)) * tl.load(b + here).to(tl.float32)
        state += u[:, None] * key[None, :]
        out = tl.sum(state * query[None, :], 1) * scale
        tl.store(output + here * V + i, out.to(output.dtype.element_ty), mask=i < V)
    tiles.store_state(final, index, column, K, V, V_FIRST, state)
