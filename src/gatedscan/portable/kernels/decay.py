"""Decay between the tokens of a chunk, for gates of any size.

With one gate a head, the running sum G is kept to twice float32's precision, and G_i - G_j is safe.

With a gate for each channel, the decay from j to i must be split into a factor for each, or the pair cannot go through
a matrix product. Pairs i > j are grouped by their *level*, the highest bit in which i and j differ. At level l, tokens
form blocks of 2**l. i is in an odd block and j in the even block before it, so the decay splits at their border:

    i's factor = exp(the sum of g from the start of its block up to i)
    j's factor = exp(the sum of g after j, up to the end of its block)

One tile holds every token's factor for a level. No factor exceeds 1, no sum cancels, and none reads a token after i.
"""

import triton
import triton.language as tl

from gatedscan import call
from gatedscan.portable.kernels import tiles
from gatedscan.portable.kernels.products import masked_sum

_FLOOR = tl.constexpr(call.GATE_FLOOR)


@triton.jit
def floored(g):
    """A NaN stays."""
    return tl.where(g < _FLOOR, _FLOOR, g)


@triton.jit
def load_gates(base, stride, count, column, K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr):
    return floored(tiles.load(base, stride, count, column, K, C, BK).to(tl.float32))


@triton.jit
def between(high, low):
    """exp(G_i - G_j) where i >= j, and 0 elsewhere, for G = high + low."""
    i = tl.arange(0, high.shape[0])
    gap = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    return tl.where(i[:, None] >= i[None, :], tl.exp(gap), 0.0)


@triton.jit
def _within(j, start, count):
    """Each mask is a range for each row, since that takes one comparison an element, and no registers to keep."""
    return (j - start).to(tl.uint32) < count.to(tl.uint32)


@triton.jit
def _block(i, level):
    """Where token i's block starts, and how many of the block's tokens are before i."""
    before = i & ((1 << level) - 1)
    return i - before, before


@triton.jit
def is_late(i, level):
    """Whether token i is the later one in its pairs at this level."""
    return (i >> level) & 1 == 1


@triton.jit
def at_level(i, j, level):
    """Whether the pair of row i and column j is of this level."""
    start, _ = _block(i ^ (1 << level), level)
    return _within(j, start, tl.zeros_like(i) + (1 << level))


@triton.jit
def spans(i, t, level):
    """Whether the gate of column t is in the factor of row i."""
    start, before = _block(i, level)
    late = is_late(i, level)
    return _within(t, tl.where(late, start, i + 1), tl.where(late, before + 1, (1 << level) - before - 1))


@triton.jit
def spanned(t, i, level):
    """The transpose: whether the gate of row t is in the factor of column i."""
    start, before = _block(t, level)
    late = is_late(t, level)
    return _within(i, tl.where(late, t, start), tl.where(late, (1 << level) - before, before))


@triton.jit
def factor(mask, g, dtype: tl.constexpr):
    """exp(mask @ g), for inputs of this dtype."""
    return tl.exp(masked_sum(mask, g, tl.zeros_like(g), 3 if dtype == tl.float32 else 2))
