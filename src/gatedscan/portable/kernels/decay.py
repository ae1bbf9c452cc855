"""Decay between the tokens of a chunk, for gates of any size.

With one gate a head, the running sum G is kept to twice float32's precision, and G_i - G_j is safe.

With a gate for each channel, the decay from j to i must be split into a factor for each, or the pair cannot go through
a matrix product. Pairs i > j are grouped by their *level*, the highest bit in which i and j differ. At level l, tokens
form blocks of 2**l. i is in an odd block and j in the even block before it, so the decay splits at their border:

    i's factor = exp(the sum of g from the start of its block up to i)
    j's factor = exp(the sum of g after j, up to the end of its block)

One tile holds every token's factor for a level. No factor exceeds 1, no sum cancels, and none reads a token after i.
The sums are products with [C, C] masks, which cost less to read from a table than to work out for each tile.
"""

import triton
import triton.language as tl

from gatedscan import call
from gatedscan.portable.kernels import tiles
from gatedscan.portable.kernels.products import masked_sum

_LIMIT = tl.constexpr(call.GATE_LIMIT)

# The table of masks is [SPANS, KINDS, C, C]. A span is SINCE, UNTIL, or LEVEL + l.
SINCE = tl.constexpr(0)  # from the chunk's start up to the token
UNTIL = tl.constexpr(1)  # after the token, up to the chunk's end
LEVEL = tl.constexpr(2)
GATES = tl.constexpr(0)  # [i, t]: whether gate t is in token i's factor
TOKENS = tl.constexpr(1)  # its transpose
PAIRS = tl.constexpr(2)  # [i, j]: whether the pair is of this level
KINDS = tl.constexpr(3)


@triton.jit
def clamped(g):
    """A NaN stays."""
    return tl.where(g < -_LIMIT, -_LIMIT, tl.where(g > _LIMIT, _LIMIT, g))


@triton.jit
def load_gates(base, stride, count, column, K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr):
    return clamped(tiles.load(base, stride, count, column, K, C, BK).to(tl.float32))


@triton.jit
def between(high, low):
    """exp(G_i - G_j) where i >= j, and 0 elsewhere, for G = high + low."""
    i = tl.arange(0, high.shape[0])
    gap = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    return tl.where(i[:, None] >= i[None, :], tl.exp(gap), 0.0)


@triton.jit
def at_level(i, j, level):
    return (i ^ j) >> level == 1


@triton.jit
def is_late(i, level):
    """Whether token i is the later one in its pairs at this level."""
    return (i >> level) & 1 == 1


@triton.jit
def in_span(i, t, span):
    """Whether gate t is in token i's factor. For SINCE and UNTIL the whole chunk is one block."""
    level = tl.where(span < LEVEL, 16, span - LEVEL)
    late = (span == SINCE) | is_late(i, level)
    first = tl.where(late, i >> level << level, i + 1)
    last = tl.where(late, i, i | ((1 << level) - 1))
    return (first <= t) & (t <= last)


@triton.jit
def fill_masks(masks, C: tl.constexpr):
    """A program takes one span."""
    span = tl.program_id(0)
    i = tl.arange(0, C)[:, None]
    j = tl.arange(0, C)[None, :]
    masks += span * (KINDS * C * C) + (i * C + j)
    tl.store(masks + GATES * C * C, _bits(in_span(i, j, span)))
    tl.store(masks + TOKENS * C * C, _bits(in_span(j, i, span)))
    tl.store(masks + PAIRS * C * C, _bits(at_level(i, j, tl.maximum(span - LEVEL, 0))))


@triton.jit
def _bits(truth):
    """Stored as integers, a mask reaches its product through registers, and so has no swizzle (see `plan`)."""
    return truth.to(tl.bfloat16).to(tl.int16, bitcast=True)


@triton.jit
def mask(masks, span, KIND: tl.constexpr, C: tl.constexpr):
    return tiles.load_square(masks + (span * KINDS + KIND) * (C * C), C).to(tl.bfloat16, bitcast=True)


@triton.jit
def factor(masks, span, g, dtype: tl.constexpr):
    """Each token's factor, for inputs of this dtype."""
    PARTS: tl.constexpr = 3 if dtype == tl.float32 else 2
    return tl.exp(masked_sum(mask(masks, span, GATES, g.shape[0]), g, tl.zeros_like(g), PARTS))
