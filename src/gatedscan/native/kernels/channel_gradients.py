"""The chunk stage with a decay for each channel.

The large products, over the value channels, come first. Their [K, C] results are then cut into `blocks`, and `pairs`
does the rest. q and k stay as they came: their norms are folded into dA and dL, and divided out of the results.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gatedscan.native.kernels import blocks, pairs, transfers, values
from gatedscan.native.kernels.cores import tensor_cores
from gatedscan.native.kernels.rounding import rounded
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import factors

# Columns of tensor memory.
_D_Q = gl.constexpr(0)
_D_K = gl.constexpr(64)
_D_E = gl.constexpr(128)
_BELOW = gl.constexpr(192)
_ABOVE = gl.constexpr(256)


@gluon.jit
def _reciprocal(table, stage, ROW: gl.constexpr):
    """A norm is 0 where the scale is, or where a vector's square overflows."""
    norm = table.vector(stage, ROW, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return gl.where(norm == 0, 0.0, 1 / norm)


@gluon.jit
def _store_block(dg, chunk, HV, x, BLOCK: gl.constexpr):
    _, head, token, count = chunk
    channel, t = transfers.indices(K, blocks.SIZE, blocks.TILE)
    t += BLOCK * blocks.SIZE
    dg += (token.to(gl.int64) * HV + head) * K
    gl.store(dg + (t * (HV * K) + channel), x.to(dg.dtype.element_ty), mask=t < count)


@gluon.jit(do_not_specialize=["places", "T", "N", "HV", "group", "part", "bits"])
def native_channel_gradients(
    q, k, v, g, b, w, U, dR, d_output, states, d_states, lost, d_lost, table, fade, dq, dk, dv, dg, db, dw, offsets,
    v_stride, scale, places, T, N, HV, group, part, bits,
    V: gl.constexpr, ROWS: gl.constexpr, HALVES: gl.constexpr, CHANNEL_B: gl.constexpr, ERASE: gl.constexpr,
    BLACKWELL: gl.constexpr,
):  # fmt: skip
    """b and db are descriptors where there is a gate for each channel. Otherwise db is a pointer, and b is not read."""
    cores = tensor_cores(BLACKWELL)
    SQUARE: gl.constexpr = cores.layout(C, C)
    TALL: gl.constexpr = cores.layout(K, C)
    i, j = transfers.indices(C, C, SQUARE)

    buffers = values.room(V, ERASE)
    d_out, u, d_r, state, d_state = buffers
    queries = transfers.room([C, K])
    keys = transfers.room([C, K])
    erase = transfers.room([C, K]) if CHANNEL_B else keys
    work = blocks.room()
    diagonal = gl.allocate_shared_memory(gl.float32, [C], table.layout)
    to_dq = gl.allocate_shared_memory(gl.float32, [C], table.layout)
    to_dk = gl.allocate_shared_memory(gl.float32, [C], table.layout)
    table = transfers.staged_table(table, ROWS)
    arrived = transfers.barriers(2)

    sources = (d_output, U, dR, states, d_states)
    batch = (places, offsets, T, N, HV, part, bits)
    values.fetch(buffers, sources, table, 0, gl.program_id(0), batch, arrived.index(0), HALVES)
    stage = gl.to_tensor(0)
    for turn in tl.range(gl.program_id(0), places, gl.num_programs(0), disable_licm=True):
        chunk = values.locate(turn, batch)
        place, head, token, count = chunk
        following = turn + gl.num_programs(0)
        transfers.reclaim(0)
        mbarrier.expect(arrived.index(1), (6 if CHANNEL_B else 4) * C * K)
        transfers.fetch_tokens(queries, q, token, count, head // group * K, arrived.index(1), True)
        transfers.fetch_tokens(keys, k, token, count, head // group * K, arrived.index(1), True)
        if CHANNEL_B:
            transfers.fetch_tokens(erase, b, token, count, head * K, arrived.index(1), True)
        # After the fetches, whose fence would wait for these.
        gates = values.load_tokens(g, chunk, HV * K, K)
        if ERASE:
            written = values.load_tokens(v, chunk, v_stride, V)
        if CHANNEL_B:
            write = values.load_tokens(w, chunk, HV * V, V)
        whole = gl.load(fade + place * K + gl.arange(0, K, gl.SliceLayout(1, blocks.TILE)))

        mbarrier.wait(arrived.index(0), stage)
        below = cores.product(_BELOW, d_out, flipped(u))
        above = cores.product(_ABOVE, u, flipped(d_r if ERASE else d_out))
        d_q = cores.product(_D_Q, flipped(state), flipped(d_out))
        d_k = cores.product(_D_K, flipped(d_state), flipped(u))
        if ERASE:
            d_e = cores.product(_D_E, flipped(state), flipped(d_r))
        blocks.store_gates(work, gates)
        to_dq.store(_reciprocal(table, stage, factors.Q_NORM) * scale)
        to_dk.store(_reciprocal(table, stage, factors.K_NORM))
        if CHANNEL_B:
            d_write = values.through_writes(d_r, written, write, dv, chunk, HV)
            values.store_tokens(dw, chunk, HV, d_write)
        elif ERASE:
            write = table.down(stage, factors.BETA, values.coalesced(V))
            d_beta = gl.sum(values.through_writes(d_r, written, write, dv, chunk, HV), 1)
        d_fade = gl.sum(values.fade_terms(state, d_state, lost, d_lost, turn, HALVES), 0)
        d_fade = (gl.convert_layout(d_fade, whole.type.layout) * whole)[:, None]

        cores = cores.wait()
        below = cores.load(below) * table.down(stage, factors.Q_NORM, SQUARE)
        below *= table.across(stage, factors.K_NORM, SQUARE)
        later = -table.across(stage, factors.K_NORM, SQUARE) if ERASE else table.across(stage, factors.Q_NORM, SQUARE)
        above = cores.load(above) * table.down(stage, factors.K_NORM, SQUARE) * later
        blocks.store_pairs(work, rounded(gl.where(i > j, below, above)))
        diagonal.store(gl.sum(gl.where(i == j, below, 0.0), 1))
        d_q = blocks.cut(cores.load(d_q) * table.across(stage, factors.Q_NORM, TALL))
        d_k = blocks.cut(cores.load(d_k) * table.across(stage, factors.K_NORM, TALL))
        d_e = blocks.cut(cores.load(d_e) * -table.across(stage, factors.K_NORM, TALL)) if ERASE else d_k
        gl.thread_barrier()
        values.fetch(buffers, sources, table, stage ^ 1, following, batch, arrived.index(0), HALVES)

        mbarrier.wait(arrived.index(1), stage)
        gate = erase if CHANNEL_B else table.buffer(stage, factors.BETA) if ERASE else None
        at_edges = pairs.between_blocks(work, queries, keys, gate, d_q, d_e, d_k, d_fade)
        for_q, for_k, for_b = (), (), ()
        for block in gl.static_range(blocks.COUNT):
            query, key = blocks.load(queries, block), blocks.load(keys, block)
            eraser = key * blocks.load(gate, block) if ERASE else None
            found = pairs.within_block(work, query, eraser, key, blocks.load(diagonal, block), at_edges[block], block)
            d_query, d_eraser, d_key, d_gate = found
            _store_block(dg, chunk, HV, d_gate, block)
            if ERASE:
                d_key += d_eraser * blocks.load(gate, block)
                for_b += (rounded(d_eraser * key) if CHANNEL_B else d_eraser * key,)
            for_q += (rounded(d_query * blocks.load(to_dq, block)),)
            for_k += (rounded(d_key * blocks.load(to_dk, block)),)

        # The results leave through the buffers that this chunk is done with.
        gl.thread_barrier()
        flipped(queries).store(blocks.joined(for_q))
        flipped(keys).store(blocks.joined(for_k))
        if CHANNEL_B:
            flipped(erase).store(blocks.joined(for_b))
        transfers.publish()
        transfers.send_tokens(queries, dq, token, count, head * K)
        transfers.send_tokens(keys, dk, token, count, head * K)
        if CHANNEL_B:
            transfers.send_tokens(erase, db, token, count, head * K)
        elif ERASE:
            d_beta += gl.convert_layout(gl.sum(blocks.joined(for_b), 0), d_beta.type.layout)
            values.store_per_token(db, chunk, HV, d_beta)
        stage ^= 1

    transfers.reclaim(0)
    cores.close()
    transfers.hold((d_out, u, d_r, state, d_state, queries, keys, erase, table.buffers, arrived))
    transfers.hold(work)
