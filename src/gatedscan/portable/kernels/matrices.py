"""The two [C, C] matrices through which the tokens of a chunk act on each other.

    A = tril(q k^T, decayed)      T = (I + tril(b k k^T, decayed, below the diagonal))^-1

A program takes one chunk of one value head, and holds both in registers. It writes A and, for a delta rule, T as two
16-bit halves (or once, in float32).
"""

import triton
import triton.language as tl

from gatedscan.portable.kernels import decay, factors, tiles
from gatedscan.portable.kernels.products import dot, dot_halves, fits, halves


@triton.jit
def dot_products(q, k, q_stride, k_stride, count, K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr, ERASE):
    """q k^T and k k^T, with no decay."""
    qk = tl.zeros([C, C], tl.float32)
    kk = tl.zeros([C, C], tl.float32)
    for column in range(0, K, BK):
        keys = tiles.load(k, k_stride, count, column, K, C, BK)
        qk = dot(tiles.load(q, q_stride, count, column, K, C, BK), tl.trans(keys), qk)
        if ERASE:
            kk = dot(keys, tl.trans(keys), kk)
    return qk, kk


@triton.jit
def _decayed_products(
    q, k, g, b, masks, q_stride, k_stride, g_stride, count,
    K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr, LEVELS: tl.constexpr, ERASE: tl.constexpr,
):  # fmt: skip
    """The same under a decay for each channel, a level at a time. Only the lower triangles mean anything."""
    dtype: tl.constexpr = q.dtype.element_ty
    i = tl.arange(0, C)[:, None]
    j = tl.arange(0, C)[None, :]
    qk = tl.zeros([C, C], tl.float32)
    kk = tl.zeros([C, C], tl.float32)
    for column in range(0, K, BK):
        gates = decay.load_gates(g, g_stride, count, column, K, C, BK)
        queries = tiles.load(q, q_stride, count, column, K, C, BK)
        keys = tiles.load(k, k_stride, count, column, K, C, BK)
        if b is not None:
            erase = tiles.load(b, g_stride, count, column, K, C, BK)
        qk += tl.where(i == j, dot(queries, tl.trans(keys)), 0.0)
        for level in range(LEVELS):
            factor = decay.factor(masks, decay.LEVEL + level, gates, dtype)
            decayed = keys.to(tl.float32) * factor
            earlier = tl.trans(decayed.to(dtype))
            pairs = decay.at_level(i, j, level)
            qk += tl.where(pairs, dot((queries.to(tl.float32) * factor).to(dtype), earlier), 0.0)
            if ERASE:
                if b is not None:
                    decayed *= erase.to(tl.float32)
                kk += tl.where(pairs, dot(decayed.to(dtype), earlier), 0.0)
    return qk, kk


@triton.jit
def _invert(lower, C: tl.constexpr, LEVELS: tl.constexpr, dtype: tl.constexpr):
    """(I + lower)^-1 by doubling blocks: [[P, 0], [L, R]]^-1 has -R^-1 L P^-1 in its corner.

    A row that overflows is marked with NaN and kept out of the products.
    """
    i = tl.arange(0, C)[:, None]
    j = tl.arange(0, C)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(decay.at_level(i, j, 0), -lower, 0.0))
    inverse = tl.where(fits(lower, dtype), inverse, float("nan"))
    lower = tl.where(fits(lower, dtype), lower, 0.0)
    for level in range(1, LEVELS):
        corners = tl.where(decay.at_level(i, j, level), lower, 0.0)
        finite = tl.where(fits(inverse, dtype), inverse, 0.0)
        if dtype == tl.float32:
            corners = dot(dot(finite, corners), finite)
        else:
            high, low = halves(finite, dtype)
            corners = dot_halves(high, low, *halves(corners, dtype))
            corners = dot_halves(*halves(corners, dtype), high, low)
        inverse = tl.where(fits(inverse, dtype), inverse - corners, float("nan"))
    return inverse


@triton.jit(do_not_specialize=["T", "N", "HV", "group"])
def matrices(
    q, k, g, b, masks, table, pairs, offsets, q_stride, k_stride, T, N, HV, group,
    K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr, LEVELS: tl.constexpr, PLANES: tl.constexpr,
    CHANNEL_G: tl.constexpr, CHANNEL_B: tl.constexpr, ERASE: tl.constexpr,
):  # fmt: skip
    place, head, token, count = tiles.chunk(offsets, T, N, HV, C)
    if count <= 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    q += token * q_stride + head // group * K
    k += token * k_stride + head // group * K
    here = (token * HV + head) * K
    i = tl.arange(0, C)[:, None]
    j = tl.arange(0, C)[None, :]

    weight = factors.row(table, place, factors.K_NORM, C)[None, :]
    if CHANNEL_G:
        erase = b + here if CHANNEL_B else None
        qk, kk = _decayed_products(
            q, k, g + here, erase, masks, q_stride, k_stride, HV * K, count, K, C, BK, LEVELS, ERASE
        )
    else:
        qk, kk = dot_products(q, k, q_stride, k_stride, count, K, C, BK, ERASE)
        if g is not None:
            high = factors.row(table, place, factors.G_HIGH, C)
            weight *= decay.between(high, factors.row(table, place, factors.G_LOW, C))

    pairs += place * (PLANES * C * C) + (i * C + j)
    q_norm = factors.row(table, place, factors.Q_NORM, C)
    tl.store(pairs, tl.where(i >= j, qk * weight * q_norm[:, None], 0.0).to(dtype))
    if ERASE:
        to_e = factors.row(table, place, factors.K_NORM, C)
        if not CHANNEL_B:
            to_e *= factors.row(table, place, factors.BETA, C)
        inverse = _invert(tl.where(i > j, kk * weight * to_e[:, None], 0.0), C, LEVELS, dtype)
        if dtype == tl.float32:
            tl.store(pairs + C * C, inverse)
        else:
            inverse_high, inverse_low = halves(inverse, dtype)
            tl.store(pairs + C * C, inverse_high)
            tl.store(pairs + 2 * C * C, inverse_low)


@triton.jit
def load_inverse(pairs, C: tl.constexpr, PLANES: tl.constexpr):
    """T's halves. In float32 they are both T."""
    return tiles.load_square(pairs + C * C, C), tiles.load_square(pairs + (PLANES - 1) * C * C, C)
