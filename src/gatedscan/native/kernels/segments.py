"""Sequences are cut into segments, so that a sweep can take them all at once. No history is dropped for that.

`native_boundaries` carries the state alone along each sequence, and marks it wherever two segments meet. It is quick
because it does little else, and takes the state in blocks, which do not act on each other where nothing is erased.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from gatedscan.native.kernels import transfers
from gatedscan.native.kernels.cores import tensor_cores
from gatedscan.native.kernels.rounding import rounded, widened
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import factors, tiles

BLOCK = gl.constexpr(64)  # the side of a program's share of the state
_STAGES = gl.constexpr(4)

# Columns of tensor memory.
_STATE = gl.constexpr(0)
_WRITTEN = gl.constexpr(64)


@gluon.jit
def locate(offsets, T, N, HV, SEGMENT: gl.constexpr):
    """A program's sequence, head, first token, count of tokens and first slot, and if it opens and closes it."""
    place, head, token, count = tiles.chunk(offsets, T, N, HV, SEGMENT)
    n = token // T if offsets is None else gl.where(count > 0, place // HV - token // SEGMENT, 0)
    start, length, slot = tiles.sequence(n, offsets, T, C)
    return n, head, token, count, slot + (token - start) // C, token == start, token + count == start + length


@gluon.jit
def mark(token, SEGMENT: gl.constexpr):
    """For the segment that starts here, and not its sequence. Such places are at least a segment apart."""
    return token // SEGMENT - 1


@gluon.jit
def _fetch(sources, buffers, arrived, where, done, BACKWARDS: gl.constexpr):
    """Starts to load the chunk that comes after `done` others, if one does."""
    y, z, table, fade = sources
    ys, zs, weights, fades = buffers
    start, length, first, steps, HV, head, y_column, z_column = where
    step = gl.cdiv(length, C) - 1 - done if BACKWARDS else done
    stage, wanted = done % _STAGES, done < steps
    token, count, arrived = start + step * C, gl.minimum(length - step * C, C), arrived.index(stage)
    mbarrier.expect(arrived, 4 * C * BLOCK + (0 if table is None else 4 * (C + BLOCK)), wanted)
    transfers.fetch_tokens(ys.index(stage), y, token, count, y_column, arrived, wanted)
    transfers.fetch_tokens(zs.index(stage), z, token, count, z_column, arrived, wanted)
    if table is not None:
        place = ((first + step) * HV + head).to(gl.int32)
        row = place * factors.ROWS + (factors.TO_Q if BACKWARDS else factors.UNTIL)
        tma.async_copy_global_to_shared(table, [row * C], arrived, weights.index(stage), wanted)
        tma.async_copy_global_to_shared(fade, [place * K], arrived, fades.index(stage), wanted)


@gluon.jit(do_not_specialize=["T", "HV", "group"])
def native_boundaries(
    y, z, table, fade, outer, marks, last, offsets, power, unit, T, HV, group,
    V: gl.constexpr, SEGMENT: gl.constexpr, V_FIRST: gl.constexpr, BACKWARDS: gl.constexpr, BLACKWELL: gl.constexpr,
):  # fmt: skip
    """From the state `outer` to the state `last`. y and z are k and v; backwards, q and dO, and the marks dS / unit."""
    cores = tensor_cores(BLACKWELL)
    SQUARE: gl.constexpr = cores.layout(BLOCK, BLOCK)
    ACROSS: gl.constexpr = gl.SliceLayout(0, SQUARE)
    BLOCKS: gl.constexpr = V * K // (BLOCK * BLOCK)
    index, block = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS
    head, row, column = index % HV, block // (K // BLOCK) * BLOCK, block % (K // BLOCK) * BLOCK
    start, length, first = tiles.sequence(index // HV, offsets, T, C)
    chunks = gl.cdiv(length, C)
    steps = chunks
    if last is None:  # The segment at the far end leads to no mark.
        steps = gl.maximum(chunks - SEGMENT // C, 0) if BACKWARDS else (length - 1) // SEGMENT * (SEGMENT // C)

    ys, zs = transfers.room([_STAGES, C, BLOCK]), transfers.room([_STAGES, C, BLOCK])
    weights = ys if table is None else gl.allocate_shared_memory(gl.float32, [_STAGES, C], table.layout)
    fades = ys if table is None else gl.allocate_shared_memory(gl.float32, [_STAGES, BLOCK], table.layout)
    arrived = transfers.barriers(_STAGES)
    sources, buffers = (y, z, table, fade), (ys, zs, weights, fades)
    where = (start, length, first, steps, HV, head, head // group * K + column, head * V + row)
    for ahead in gl.static_range(_STAGES - 1):
        _fetch(sources, buffers, arrived, where, gl.to_tensor(ahead), BACKWARDS)

    i, j = transfers.indices(BLOCK, BLOCK, SQUARE)
    within = (row + i) * K + (column + j) if V_FIRST else (row + i) + (column + j) * V
    if outer is None:
        state = gl.zeros([BLOCK, BLOCK], gl.float32, SQUARE)
    else:
        state = gl.load(outer + index.to(gl.int64) * (K * V) + within).to(gl.float32)
        if BACKWARDS:
            state /= unit

    for done in range(steps):
        stage = done % _STAGES
        mbarrier.wait(arrived.index(stage), done // _STAGES & 1)
        written = flipped(zs.index(stage))
        if table is not None:
            state *= fades.index(stage).load(ACROSS)[None, :]
        if table is not None or BACKWARDS:
            weight = power if table is None else weights.index(stage).load(ACROSS)[None, :]
            written = cores.operand(_WRITTEN, rounded(widened(written.load(SQUARE)) * weight))
        total = cores.add(cores.seeded(_STATE, state), written, ys.index(stage))
        gl.thread_barrier()  # Every warp is through with the last stage.
        _fetch(sources, buffers, arrived, where, done + (_STAGES - 1), BACKWARDS)
        cores = cores.wait()
        state = cores.load(total)
        border = chunks - 1 - done if BACKWARDS else done + 1
        if border % (SEGMENT // C) == 0 and border > 0 and border < chunks:
            gl.store(marks + (mark(start + border * C, SEGMENT) * HV + head) * (K * V) + within, state)

    cores.close()
    if last is not None:
        state = state * unit if BACKWARDS else state
        gl.store(last + index.to(gl.int64) * (K * V) + within, state.to(last.dtype.element_ty))
