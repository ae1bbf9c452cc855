"""The chunk stage with a decay for each channel: the transpose of `matrices`, a level at a time (see `decay`).

At a level, a token is either the later or the earlier one in all its pairs. So one tile x holds the later tokens'
decayed q and the earlier tokens' decayed k, and one product with the symmetric dA + dA^T gives dq for the first and dk
for the second. dL does the same for e = b k. Each factor's gradient goes to just the gates in it, so dg is right for
strong decay, and exactly 0 at a reset. dq and dk are with respect to the normalised vectors, for one value head.

A program takes one chunk of one value head. It holds dA and dL, and four [C, BK] accumulators for a block of K.
"""

import triton
import triton.language as tl

from gatedscan.portable.kernels import chunk_sums, decay, factors, tiles
from gatedscan.portable.kernels.products import dot, masked_sum


@triton.jit
def _symmetric(x, i, j):
    return tl.where(i > j, x, tl.trans(x))


@triton.jit
def _spread(masks, span, d_sum, d_g, PARTS: tl.constexpr):
    """Adds the gradient of each token's sum of gates to those gates."""
    return masked_sum(decay.mask(masks, span, decay.TOKENS, d_g.shape[0]), d_sum, d_g, PARTS)


@triton.jit(do_not_specialize=["T", "N", "HV", "group", "part", "bits"])
def channel_gradients(
    q, k, v, g, b, w, U, dR, d_output, states, d_states, masks, table, fade, dq, dk, dv, dg, db, dw, offsets,
    q_stride, k_stride, v_stride, U_stride, scale, T, N, HV, group, part, bits,
    K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, LEVELS: tl.constexpr,
    HALVES: tl.constexpr, CHANNEL_B: tl.constexpr, ERASE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    place, head, token, count = tiles.chunk_at(tl.program_id(0), offsets, T, N, HV, part, bits, C)
    if count <= 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    PARTS: tl.constexpr = 3 if dtype == tl.float32 else 2
    here = token * HV + head
    q += token * q_stride + head // group * K
    k += token * k_stride + head // group * K
    U += token * U_stride + head * V
    d_output += here * V
    states += index * (HALVES * V * K)
    d_states += index * (HALVES * V * K)
    i = tl.arange(0, C)[:, None]
    j = tl.arange(0, C)[None, :]
    q_norm = factors.row(table, place, factors.Q_NORM, C)[:, None]
    k_norm = factors.row(table, place, factors.K_NORM, C)[:, None]
    if ERASE:
        dR += here * V
        dv += here * V
        v += token * v_stride + head * V
        if CHANNEL_B:
            chunk_sums.through_writes(v, w + here * V, None, dR, dv, dw + here * V, v_stride, HV * V, count, V, C, BV)
        else:
            beta = factors.row(table, place, factors.BETA, C)
            d_beta = chunk_sums.through_writes(v, None, beta, dR, dv, None, v_stride, HV * V, count, V, C, BV)

    d_a, d_l = chunk_sums.through_pairs(d_output, U, dR, U_stride, HV * V, count, V, C, BV)
    diagonal = tl.sum(tl.where(i == j, d_a, 0.0), 1)[:, None]
    d_a = _symmetric(d_a.to(dtype), i, j)
    d_l = _symmetric(d_l.to(dtype), i, j)

    for column in range(0, K, BK):
        d_q, d_e, d_k, d_fade = chunk_sums.through_states(
            d_output, U, dR, states, d_states, U_stride, HV * V, count, column, K, V, C, BK, BV, HALVES, True
        )
        gates = decay.load_gates(g + here * K, HV * K, count, column, K, C, BK)
        queries = tiles.load(q, q_stride, count, column, K, C, BK).to(tl.float32) * q_norm
        keys = tiles.load(k, k_stride, count, column, K, C, BK).to(tl.float32) * k_norm
        if CHANNEL_B:
            erase = tiles.load(b + here * K, HV * K, count, column, K, C, BK).to(tl.float32)
        elif ERASE:
            erase = beta[:, None]

        since = decay.factor(masks, decay.SINCE, gates, dtype)
        d_q *= since
        d_sum = queries * d_q
        if ERASE:
            d_e *= since
            d_sum += keys * erase * d_e
        d_g = tl.zeros_like(d_q) + (d_fade * factors.load_fade(fade, place, column, K, BK))[None, :]
        d_g = _spread(masks, decay.SINCE, d_sum, d_g, PARTS)
        d_k *= decay.factor(masks, decay.UNTIL, gates, dtype)
        d_g = _spread(masks, decay.UNTIL, keys * d_k, d_g, PARTS)
        d_q += diagonal * keys
        d_k += diagonal * queries

        for level in range(LEVELS):
            span = decay.LEVEL + level
            factor = decay.factor(masks, span, gates, dtype)
            late = decay.is_late(i, level)
            pairs = decay.mask(masks, span, decay.PAIRS, C).to(dtype)
            x = factor * tl.where(late, queries, keys)
            d_x = dot(d_a * pairs, x.to(dtype))
            d_sum = x * d_x
            d_q += tl.where(late, d_x * factor, 0.0)
            if ERASE:
                y = factor * keys * tl.where(late, erase, 1.0)
                d_y = dot(d_l * pairs, y.to(dtype))
                d_sum += y * d_y
                d_e += tl.where(late, d_y * factor, 0.0)
                d_x += d_y
            d_k += tl.where(late, 0.0, d_x * factor)
            d_g = _spread(masks, span, d_sum, d_g, 1 if dtype == tl.bfloat16 else PARTS)

        if ERASE:
            d_k += erase * d_e
            if CHANNEL_B:
                tiles.store(db + here * K, HV * K, count, column, K, keys * d_e)
            else:
                d_beta += tl.sum(keys * d_e, 1)
        tiles.store(dq + here * K, HV * K, count, column, K, d_q * scale)
        tiles.store(dk + here * K, HV * K, count, column, K, d_k)
        tiles.store(dg + here * K, HV * K, count, column, K, d_g)

    if ERASE and not CHANNEL_B:
        tiles.store_per_token(db + here, HV, count, d_beta)
