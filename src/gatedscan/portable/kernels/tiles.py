"""Where a chunk lies, and how its tiles are read and written.

Tensors are [tokens, heads, channels], with the batch folded into the tokens. Every chunk has a slot, which indexes the
tables that the kernels pass on. A packed sequence n that starts at token s takes slots from s // C + n. That leaves a
few slots idle, and needs no sum over the lengths, so the host never reads them.

A launch may take only one of 2^bits equal parts of each sequence. The states are then held for that part alone, on
shelves, which are numbered as the slots of chunks 2^bits times as long would be.

A chunk's address is 64-bit; offsets within it are 32-bit.
"""

import triton
import triton.language as tl


@triton.jit
def sequence(n, offsets, T, C: tl.constexpr):
    """Sequence n's first token, length and first slot. Offsets that are out of range or order are clamped."""
    if offsets is None:
        start = n.to(tl.int64) * T
        length = T
        slot = n.to(tl.int64) * tl.cdiv(T, C)
    else:
        start = tl.minimum(tl.maximum(tl.load(offsets + n).to(tl.int64), 0), T)
        end = tl.minimum(tl.maximum(tl.load(offsets + n + 1).to(tl.int64), start), T)
        length = (end - start).to(tl.int32)
        slot = start // C + n
    return start, length, slot


@triton.jit
def _spans(length, bits, C: tl.constexpr):
    return (tl.cdiv(length, C) + ((1 << bits) - 1)) >> bits


@triton.jit
def sequence_part(n, offsets, T, part, bits, C: tl.constexpr):
    """The same for one part of it, and that part's first shelf."""
    start, length, slot = sequence(n, offsets, T, C)
    steps = _spans(length, bits, C)
    shelf = n.to(tl.int64) * steps if offsets is None else (start // C >> bits) + n
    skipped = part * steps
    return start + skipped * C, tl.minimum(tl.maximum(length - skipped * C, 0), steps * C), slot + skipped, shelf


@triton.jit
def chunk(offsets, T, N, HV, C: tl.constexpr):
    """This program's place in the tables, head, first token and count of tokens, which is 0 or less if it is idle."""
    return chunk_at(tl.program_id(0), offsets, T, N, HV, 0, 0, C)


@triton.jit
def chunk_at(index, offsets, T, N, HV, part, bits, C: tl.constexpr):
    """The same for the chunk whose states have this index among those of a part."""
    shelf = index // HV
    if offsets is None:
        n = shelf // _spans(T, bits, C)
    else:
        n = shelf * 0
        above = N
        while n + 1 < above:
            middle = n + (above - n) // 2
            reached = (tl.load(offsets + middle) // C >> bits) + middle <= shelf
            n = tl.where(reached, middle, n)
            above = tl.where(reached, above, middle)
    start, length, slot, first = sequence_part(n, offsets, T, part, bits, C)
    skipped = (shelf - first) * C
    count = tl.where(skipped < 0, 0, tl.maximum(tl.minimum(length - skipped, C), 0)).to(tl.int32)
    return index + tl.where(count > 0, slot - first, 0) * HV, index % HV, start + skipped, count


@triton.jit
def _tile(base, stride, count, column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i = tl.arange(0, ROWS)[:, None]
    j = column + tl.arange(0, COLUMNS)[None, :]
    mask = i < count
    if WIDTH % COLUMNS != 0:
        mask &= j < WIDTH
    return base + (i * stride + j), mask


@triton.jit
def load(base, stride, count, column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A [ROWS, COLUMNS] tile from `column` on, of a matrix with `count` rows of WIDTH. Outside it, zeros."""
    pointers, mask = _tile(base, stride, count, column, WIDTH, ROWS, COLUMNS)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store(base, stride, count, column, WIDTH: tl.constexpr, tile):
    pointers, mask = _tile(base, stride, count, column, WIDTH, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(base.dtype.element_ty), mask=mask)


@triton.jit
def load_per_token(base, HV, count, C: tl.constexpr):
    i = tl.arange(0, C)
    return tl.load(base + i * HV, mask=i < count, other=0.0).to(tl.float32)


@triton.jit
def store_per_token(base, HV, count, values):
    i = tl.arange(0, values.shape[0])
    tl.store(base + i * HV, values.to(base.dtype.element_ty), mask=i < count)


@triton.jit
def load_square(base, C: tl.constexpr):
    return tl.load(base + (tl.arange(0, C)[:, None] * C + tl.arange(0, C)[None, :]))


@triton.jit
def _state(base, index, row, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, V_FIRST):
    i = row + tl.arange(0, BV)[:, None]
    j = tl.arange(0, BK)[None, :]
    within = i * K + j if V_FIRST else i + j * V
    return base + index.to(tl.int64) * (K * V) + within, (i < V) & (j < K)


@triton.jit
def load_state(base, index, row, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, V_FIRST):
    """BV rows of a caller's state, transposed: kernels hold a state as [V, K]. No state is a state of zeros."""
    if base is None:
        state = tl.zeros([BV, BK], tl.float32)
    else:
        pointers, mask = _state(base, index, row, K, V, BK, BV, V_FIRST)
        state = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return state


@triton.jit
def store_state(base, index, row, K: tl.constexpr, V: tl.constexpr, V_FIRST, state):
    if base is not None:
        pointers, mask = _state(base, index, row, K, V, state.shape[1], state.shape[0], V_FIRST)
        tl.store(pointers, state.to(base.dtype.element_ty), mask=mask)
