"""What reaches q, k, e = b k and the gates through the pairs of a chunk's tokens, under a decay for each channel.

The pairs' gradients are one matrix: dA below the diagonal, and above it the transpose of dL, or of dA where nothing is
erased. Between blocks the decay splits at their edges, with one number a channel for each whole block in between.
Within a block it goes by levels (see `portable.kernels.decay`). Each term goes to just the gates that it spans.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from gatedscan.native.kernels import blocks
from gatedscan.native.kernels.blocks import COUNT, SIZE
from gatedscan.portable.kernels import decay


@gluon.jit
def _decayed(work, queries, keys, gate):
    """For each block: q and e decayed since its start and k until its end, as operands; and its whole decay."""
    q, e, k, fades = (), (), (), ()
    for block in gl.static_range(COUNT):
        gates, raw = blocks.gates(work, block), blocks.load(keys, block)
        sums = blocks.sums(work, gates, decay.SINCE)
        since = gl.exp2(sums)
        q += (blocks.operand(blocks.load(queries, block) * since),)
        if gate is not None:
            e += (blocks.operand(raw * blocks.load(gate, block) * since),)
        k += (blocks.operand(raw * gl.exp2(blocks.sums(work, gates, decay.UNTIL))),)
        fades += (gl.exp2(gl.sum(gl.where(blocks.tokens() == SIZE - 1, sums, 0.0), 1))[:, None],)
    return q, e, k, fades


@gluon.jit
def _passing(terms, fades, FIRST: gl.constexpr, END: gl.constexpr):
    """Each channel's sum of terms that have yet to pass over these blocks."""
    total = gl.sum(terms, 1)[:, None]
    for block in gl.static_range(FIRST, END):
        total *= fades[block]
    return total


@gluon.jit
def _from_earlier(work, decayed, d_q, d_e, BLOCK: gl.constexpr):
    """Carries a block's dq and de from the chunk's start to its own. Also returns what passed over each on the way."""
    q, e, k, fades = decayed
    passed = ()
    for other in gl.static_range(BLOCK):
        terms = blocks.as_tile(q[BLOCK]) * d_q
        d_q = mma_v2(k[other], blocks.pairs(work, BLOCK, other, True), d_q * fades[other])
        if len(e) > 0:
            terms += blocks.as_tile(e[BLOCK]) * d_e
            d_e = mma_v2(k[other], blocks.pairs(work, other, BLOCK, False), d_e * fades[other])
        passed += (_passing(terms, fades, other, BLOCK),)
    return d_q, d_e, passed


@gluon.jit
def _from_later(work, decayed, d_k, BLOCK: gl.constexpr):
    """Carries a block's dk from the chunk's end to its own."""
    q, e, _, fades = decayed
    for other in gl.static_range(COUNT - 1, BLOCK, -1):
        d_k = mma_v2(q[other], blocks.pairs(work, other, BLOCK, False), d_k * fades[other])
        if len(e) > 0:
            d_k = mma_v2(e[other], blocks.pairs(work, BLOCK, other, True), d_k)
    return d_k


@gluon.jit
def between_blocks(work, queries, keys, gate, d_q, d_e, d_k, d_fade):
    """For each block: its dq, de and dk at its own edges, and what each of its gates gets from passing terms.

    They are given at the chunk's edges, and `d_fade` is what passes over the whole chunk.
    """
    decayed = _decayed(work, queries, keys, gate)
    _, _, k, fades = decayed
    later = ()
    for block in gl.static_range(COUNT):
        later += (_from_earlier(work, decayed, d_q[block], d_e[block], block),)
    found = ()
    for block in gl.static_range(COUNT):
        d_g = d_fade
        for other in gl.static_range(block + 1, COUNT):
            d_g += later[other][2][block]
        found += ((later[block][0], later[block][1], _from_later(work, decayed, d_k[block], block), d_g),)
        d_fade += _passing(blocks.as_tile(k[block]) * d_k[block], fades, block + 1, COUNT)
    return found


@gluon.jit
def within_block(work, q, e, k, diagonal, at_edges, BLOCK: gl.constexpr):
    """A block's dq, de, dk and dg. `e` is None where nothing is erased."""
    d_q, d_e, d_k, d_g = at_edges
    gates = blocks.gates(work, BLOCK)
    since = gl.exp2(blocks.sums(work, gates, decay.SINCE))
    d_q *= since
    d_sum = d_q * q
    if e is not None:
        d_e *= since
        d_sum += d_e * e
    d_g = blocks.spread(work, blocks.zeros() + d_g, d_sum, decay.SINCE)
    d_k *= gl.exp2(blocks.sums(work, gates, decay.UNTIL))
    d_g = blocks.spread(work, d_g, d_k * k, decay.UNTIL)
    d_q += diagonal * k
    d_k += diagonal * q

    cell = blocks.pairs(work, BLOCK, BLOCK, False)
    if e is not None:
        flipped_cell = blocks.pairs(work, BLOCK, BLOCK, True)
    for level in gl.static_range(blocks.LEVELS):
        factor = gl.exp2(blocks.sums(work, gates, decay.LEVEL + level))
        late, mask = decay.is_late(blocks.tokens(), level), blocks.level_mask(work, level)
        x = gl.where(late, q, k) * factor
        if e is None:
            d_x = mma_v2(blocks.operand(x), cell * mask, blocks.zeros())
            d_sum, d_earlier = d_x * x, d_x
        else:
            y = gl.where(late, e, k) * factor
            d_x = mma_v2(blocks.operand(y), flipped_cell * mask, blocks.zeros())
            d_y = mma_v2(blocks.operand(x), cell * mask, blocks.zeros())
            d_sum, d_earlier = d_x * x + d_y * y, d_x + d_y
            d_e = gl.where(late, d_e + d_y * factor, d_e)
        d_q = gl.where(late, d_q + d_x * factor, d_q)
        d_k = gl.where(late, d_k, d_k + d_earlier * factor)
        d_g = blocks.spread(work, d_g, d_sum, decay.LEVEL + level)
    return d_q, d_e, d_k, d_g
