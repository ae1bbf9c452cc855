"""The chunk stage where channels decay alike, or not at all. With D the decay between tokens, and e = beta k:

    dA = D (dO U^T)         dq = exp(G) dO S^T + dA k
    dL = -D (dR U^T)        de = -exp(G) dR S^T + dL k         dk = exp(G_C - G) U dS^T + dA^T q + dL^T e + beta de

dg_t is the sum of every term whose decay spans token t. Nothing is added only to be taken away, so it is right for
strong decay too, and exactly 0 at a reset. dq and dk are with respect to the normalised vectors, for one value head.

A program takes one chunk of one value head. It holds dA and dL, and works through K in blocks of [C, BK].
"""

import triton
import triton.language as tl

from gatedscan.portable.kernels import chunk_sums, decay, factors, tiles
from gatedscan.portable.kernels.matrices import dot_products
from gatedscan.portable.kernels.products import dot, masked_sum


@triton.jit(do_not_specialize=["T", "N", "HV", "group", "part", "bits"])
def gradients(
    q, k, v, U, dR, d_output, states, d_states, table, fade, dq, dk, dv, dg, db, offsets,
    q_stride, k_stride, v_stride, U_stride, scale, T, N, HV, group, part, bits,
    K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    HALVES: tl.constexpr, ERASE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    place, head, token, count = tiles.chunk_at(tl.program_id(0), offsets, T, N, HV, part, bits, C)
    if count <= 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    DECAYS: tl.constexpr = dg is not None
    here = token * HV + head
    q += token * q_stride + head // group * K
    k += token * k_stride + head // group * K
    U += token * U_stride + head * V
    d_output += here * V
    states += index * (HALVES * V * K)
    d_states += index * (HALVES * V * K)
    i = tl.arange(0, C)[:, None]
    j = tl.arange(0, C)[None, :]
    q_norm = factors.row(table, place, factors.Q_NORM, C)
    k_norm = factors.row(table, place, factors.K_NORM, C)
    if ERASE:
        dR += here * V
        beta = factors.row(table, place, factors.BETA, C)
        v += token * v_stride + head * V
        d_beta = chunk_sums.through_writes(v, None, beta, dR, dv + here * V, None, v_stride, HV * V, count, V, C, BV)

    d_a, d_l = chunk_sums.through_pairs(d_output, U, dR, U_stride, HV * V, count, V, C, BV)
    if DECAYS:
        high = factors.row(table, place, factors.G_HIGH, C)
        between = decay.between(high, factors.row(table, place, factors.G_LOW, C))
        d_a *= between
        d_l *= between
    d_a = tl.where(i >= j, d_a, 0.0)
    d_l = tl.where(i > j, d_l, 0.0)
    if DECAYS or ERASE:
        qk, kk = dot_products(q, k, q_stride, k_stride, count, K, C, BK, ERASE)
        terms = d_a * qk * q_norm[:, None] * k_norm[None, :]
        if ERASE:
            kk *= d_l * k_norm[:, None] * k_norm[None, :]
            d_beta += tl.sum(kk, 1)
            terms += kk * beta[:, None]
        if DECAYS:
            from_i_on = masked_sum(j >= i, terms, tl.zeros_like(terms), 3 if dtype == tl.float32 else 2)
            d_g = tl.sum(tl.where(j < i, from_i_on, 0.0), 1)
    a_for_q = (d_a * k_norm[None, :]).to(dtype)
    a_for_k = tl.trans((d_a * q_norm[:, None]).to(dtype))
    if ERASE:
        l_for_e = (d_l * beta[:, None] * k_norm[None, :]).to(dtype)
        l_for_k = tl.trans((d_l * (beta * k_norm)[:, None]).to(dtype))

    since = tl.exp(high) if DECAYS else tl.full([C], 1.0, tl.float32)
    until = factors.row(table, place, factors.UNTIL, C) if DECAYS else since
    d_since = tl.zeros([C], tl.float32)
    d_until = tl.zeros([C], tl.float32)
    d_whole = tl.zeros([BK], tl.float32)
    for column in range(0, K, BK):
        d_q, d_e, d_k, d_fade = chunk_sums.through_states(
            d_output, U, dR, states, d_states, U_stride, HV * V, count, column, K, V, C, BK, BV, HALVES, DECAYS
        )
        queries = tiles.load(q, q_stride, count, column, K, C, BK)
        keys = tiles.load(k, k_stride, count, column, K, C, BK)
        if DECAYS:
            d_q *= since[:, None]
            d_k *= until[:, None]
            d_since += tl.sum(d_q * queries.to(tl.float32), 1) * q_norm
            d_until += tl.sum(d_k * keys.to(tl.float32), 1) * k_norm
            d_whole += d_fade * factors.load_fade(fade, place, column, K, BK)
        if ERASE:
            d_erased = tl.sum(d_e * keys.to(tl.float32), 1) * k_norm * since
            d_beta += d_erased
            d_since += d_erased * beta
            d_k = dot(l_for_e, keys, dot(l_for_k, keys, d_k + d_e * (beta * since)[:, None]))
        tiles.store(dq + here * K, HV * K, count, column, K, dot(a_for_q, keys, d_q) * scale)
        tiles.store(dk + here * K, HV * K, count, column, K, dot(a_for_k, queries, d_k))

    if DECAYS:
        d_g += tl.sum(tl.where(j >= i, d_since[None, :], d_until[None, :]), 1) + tl.sum(d_whole, 0)
        tiles.store_per_token(dg + here, HV, count, d_g)
    if ERASE:
        tiles.store_per_token(db + here, HV, count, d_beta)
