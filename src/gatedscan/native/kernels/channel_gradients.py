"""The chunk stage with a decay for each channel. `portable.kernels.channel_gradients` has the method.

Tiles are [K, C], so that each product's left operand comes from registers and a warp group needs nothing from the
other. q and k stay as they came: their norms are folded into dA and dL, and divided out of the results. So that three
accumulators are enough, the levels are walked once for q with dA, and once more for e = b k with dL.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gatedscan.native.kernels import levels, transfers, values
from gatedscan.native.kernels.cores import tensor_cores
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import decay, factors


@gluon.jit
def _tile(buffer, layout: gl.constexpr):
    return flipped(buffer).load(layout).to(gl.float32)


@gluon.jit
def _per_norm(x, norm):
    """A norm is 0 where the scale is, or where a vector's square overflows."""
    return x * gl.where(norm == 0, 0.0, 1 / norm)


@gluon.jit
def _send(buffer, x, tensor, chunk):
    """Stores a [K, C] tile through a buffer that this chunk is done with."""
    _, head, token, count = chunk
    gl.thread_barrier()
    flipped(buffer).store(x.to(gl.bfloat16))
    transfers.publish()
    transfers.send_tokens(buffer, tensor, token, count, head * K)


@gluon.jit(do_not_specialize=["places", "T", "N", "HV", "group"])
def native_channel_gradients(
    q, k, v, g, b, w, U, dR, d_output, states, d_states, lost, d_lost, table, fade, dq, dk, dv, dg, db, dw, offsets,
    v_stride, scale, places, T, N, HV, group,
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
    work = levels.room()
    table = transfers.staged_table(table, ROWS)
    arrived = transfers.barriers(2)

    sources = (d_output, U, dR, states, d_states)
    batch = (places, offsets, T, N, HV)
    values.fetch(buffers, sources, table, 0, gl.program_id(0), batch, arrived.index(0), HALVES)
    stage = gl.to_tensor(0)
    for turn in tl.range(gl.program_id(0), places, gl.num_programs(0), disable_licm=True):
        chunk = values.locate(turn, batch)
        place, head, token, count = chunk
        following = turn + gl.num_programs(0)
        gates = values.load_tokens(g, chunk, HV * K, K)
        if ERASE:
            written = values.load_tokens(v, chunk, v_stride, V)
        if CHANNEL_B:
            write = values.load_tokens(w, chunk, HV * V, V)
        transfers.reclaim(0)
        mbarrier.expect(arrived.index(1), (6 if CHANNEL_B else 4) * C * K)
        transfers.fetch_tokens(queries, q, token, count, head // group * K, arrived.index(1), True)
        transfers.fetch_tokens(keys, k, token, count, head // group * K, arrived.index(1), True)
        if CHANNEL_B:
            transfers.fetch_tokens(erase, b, token, count, head * K, arrived.index(1), True)

        mbarrier.wait(arrived.index(0), stage)
        d_fade = gl.sum(values.fade_terms(state, d_state, lost, d_lost, place, HALVES), 0)
        d_fade *= gl.load(fade + place * K + gl.arange(0, K, d_fade.type.layout))
        d_fade = gl.convert_layout(d_fade, gl.SliceLayout(1, TALL))
        levels.store_gates(work, gates)
        if CHANNEL_B:
            d_write = values.through_writes(d_r, written, write, dv, chunk, HV)
            values.store_tokens(dw, chunk, HV, d_write)
        elif ERASE:
            write = table.down(stage, factors.BETA, values.coalesced(V))
            d_beta = gl.sum(values.through_writes(d_r, written, write, dv, chunk, HV), 1)

        # k, through the last state.
        d_k = cores.product(levels.PRODUCT, flipped(d_state), flipped(u))
        cores, until = levels.factor(cores, work, decay.UNTIL)
        d_k = cores.load(d_k) * until * table.across(stage, factors.K_NORM, TALL)
        mbarrier.wait(arrived.index(1), stage)
        d_g = cores.seeded(levels.D_G, gl.zeros([K, C], gl.float32, TALL) + d_fade[:, None])
        cores, d_g = levels.spread(cores, work, d_g, d_k * _tile(keys, TALL))

        # q, through the first state and through dA.
        d_q = cores.product(levels.PRODUCT, flipped(state), flipped(d_out))
        d_a = cores.product(levels.PAIRS, d_out, flipped(u))
        cores, since = levels.factor(cores, work, decay.SINCE)
        d_q = cores.load(d_q) * since * table.across(stage, factors.Q_NORM, TALL)
        d_a = cores.load(d_a) * table.down(stage, factors.Q_NORM, SQUARE) * table.across(stage, factors.K_NORM, SQUARE)
        if not ERASE:
            gl.thread_barrier()
            values.fetch(buffers, sources, table, stage ^ 1, following, batch, arrived.index(0), HALVES)
        cores, d_g = levels.spread(cores, work, d_g, d_q * _tile(queries, TALL))
        diagonal = gl.convert_layout(gl.sum(gl.where(i == j, d_a, 0.0), 1), gl.SliceLayout(0, TALL))[None, :]
        d_q += diagonal * _tile(keys, TALL)
        d_k += diagonal * _tile(queries, TALL)
        cores, d_g, d_q, d_k = levels.walk(cores, work, d_a, keys, queries, None, d_g, d_q, d_k)
        _send(queries, _per_norm(d_q, table.across(stage, factors.Q_NORM, TALL)) * scale, dq, chunk)

        # e, through the first state and through dL.
        if ERASE:
            gate = erase if CHANNEL_B else table.buffer(stage, factors.BETA)
            d_e = cores.product(levels.PRODUCT, flipped(state), flipped(d_r))
            d_l = cores.product(levels.PAIRS, d_r, flipped(u))
            cores, since = levels.factor(cores, work, decay.SINCE)
            d_e = cores.load(d_e) * since * -table.across(stage, factors.K_NORM, TALL)
            d_l = cores.load(d_l) * -table.down(stage, factors.K_NORM, SQUARE)
            d_l *= table.across(stage, factors.K_NORM, SQUARE)
            gl.thread_barrier()
            values.fetch(buffers, sources, table, stage ^ 1, following, batch, arrived.index(0), HALVES)
            cores, d_g = levels.spread(cores, work, d_g, d_e * _tile(keys, TALL) * levels.load_gate(gate, TALL))
            cores, d_g, d_e, d_k = levels.walk(cores, work, d_l, keys, None, gate, d_g, d_e, d_k)
            d_k += d_e * levels.load_gate(gate, TALL)
            if CHANNEL_B:
                _send(erase, d_e * _tile(keys, TALL), db, chunk)
            else:
                d_beta += gl.convert_layout(gl.sum(d_e * _tile(keys, TALL), 0), d_beta.type.layout)
                values.store_per_token(db, chunk, HV, d_beta)

        _send(keys, _per_norm(d_k, table.across(stage, factors.K_NORM, TALL)), dk, chunk)
        values.store_tokens(dg, chunk, HV, flipped(cores.load(d_g)))
        stage ^= 1

    transfers.reclaim(0)
    cores.close()
    transfers.hold((d_out, u, d_r, state, d_state, queries, keys, erase, table.buffers, arrived))
    transfers.hold(work)
