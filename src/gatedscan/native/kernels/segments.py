"""Sequences are cut into segments, so that a sweep can take them all at once. No history is dropped for that.

`boundaries` carries the state alone along each sequence, and marks it wherever two segments meet. It is quick because
it does little else, and because it cuts the state into blocks, which do not act on each other where nothing is erased.
Such places are at least a segment apart, so their token's number, over SEGMENT, says which mark is theirs.
"""

import triton
import triton.language as tl

from gatedscan.portable.kernels import factors, tiles


@triton.jit
def locate(offsets, T, N, HV, C: tl.constexpr, SEGMENT: tl.constexpr):
    """A program's sequence, head, first token, count of tokens and first slot, and if it opens and closes it."""
    place, head, token, count = tiles.chunk(offsets, T, N, HV, SEGMENT)
    n = token // T if offsets is None else tl.where(count > 0, place // HV - token // SEGMENT, 0)
    start, length, slot = tiles.sequence(n, offsets, T, C)
    return n, head, token, count, slot + (token - start) // C, token == start, token + count == start + length


@triton.jit
def mark(token, SEGMENT: tl.constexpr):
    return token // SEGMENT - 1


@triton.jit(do_not_specialize=["T", "HV", "group"])
def boundaries(
    y, z, table, fade, first, marks, last, offsets, y_stride, z_stride, power, unit, T, HV, group,
    K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, SEGMENT: tl.constexpr, BLOCK: tl.constexpr,
    V_FIRST: tl.constexpr, BACKWARDS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """y and z are k and v, or backwards q and dO. The marks then hold dS / unit. A program takes a square block."""
    BLOCKS: tl.constexpr = V // BLOCK * (K // BLOCK)
    index, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    head, row, column = index % HV, block // (K // BLOCK) * BLOCK, block % (K // BLOCK) * BLOCK
    start, length, slot = tiles.sequence(index // HV, offsets, T, C)
    i = row + tl.arange(0, BLOCK)[:, None]
    j = column + tl.arange(0, BLOCK)[None, :]
    within = i * K + j if V_FIRST else i + j * V
    if first is None:
        state = tl.zeros([BLOCK, BLOCK], tl.float32)
    else:
        state = tl.load(first + index.to(tl.int64) * (K * V) + within).to(tl.float32)
        if BACKWARDS:
            state /= unit

    count = (length - 1) // SEGMENT + (length > 0)
    for passed in range(count - 1 if last is None else count):
        skipped = (count - 1 - passed if BACKWARDS else passed) * SEGMENT
        tokens = tl.minimum(length - skipped, SEGMENT)
        steps = tl.cdiv(tokens, C)
        for done in tl.range(0, steps, num_stages=STAGES):
            step = skipped // C + (steps - 1 - done if BACKWARDS else done)
            token, left, place = start + step * C, length - step * C, (slot + step) * HV + head
            keys = tiles.load(y + token * y_stride + head // group * K, y_stride, left, column, K, C, BLOCK)
            values = tl.trans(tiles.load(z + token * z_stride + head * V, z_stride, left, row, V, C, BLOCK))
            if table is not None:
                state *= tl.load(fade + place * K)
                weights = factors.row(table, place, factors.TO_Q if BACKWARDS else factors.UNTIL, C)
                values = (values.to(tl.float32) * weights[None, :]).to(tl.bfloat16)
            elif BACKWARDS:
                values = (values.to(tl.float32) * power).to(tl.bfloat16)
            state = tl.dot(values, keys, state)
        here = mark(start + skipped + (0 if BACKWARDS else tokens), SEGMENT)
        tl.store(marks + (here * HV + head) * (K * V) + within, state, mask=passed < count - 1)
    if last is not None:
        state = state * unit if BACKWARDS else state
        tl.store(last + index.to(tl.int64) * (K * V) + within, state.to(last.dtype.element_ty))
