"""A delta rule's chunk stage, where channels decay alike or not at all. `portable.kernels.gradients` has the equations.

Tiles have a token in each row, and each of two warp groups takes half of the columns. A chunk has two parts: the
products over value channels, then those with q and k. Each part's tiles are fetched during the other.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gatedscan.native.kernels import transfers, values
from gatedscan.native.kernels.cores import tensor_cores
from gatedscan.native.kernels.rounding import halves, ones_where
from gatedscan.native.kernels.transfers import SWIZZLED, C, K, flipped
from gatedscan.portable.kernels import factors

# Columns of tensor memory. The second part reuses those of dA and dL.
_D_Q = gl.constexpr(0)
_D_K = gl.constexpr(128)
_D_E = gl.constexpr(256)
_WITH_Q = gl.constexpr(384)
_WITH_E = gl.constexpr(448)

# The [C, C] operands in shared memory. dq and dk leave through the same room.
_A_FOR_Q = gl.constexpr(0)
_A_FOR_K = gl.constexpr(1)
_L_FOR_E = gl.constexpr(2)
_L_FOR_K = gl.constexpr(3)
_TERMS = gl.constexpr(4)  # in two halves
_SQUARES = gl.constexpr(6)


@gluon.jit
def _fetch_keys(queries, keys, q, k, turn, batch, group, arrived):
    wanted = turn < batch[0]
    _, head, token, count = values.locate(turn, batch)
    mbarrier.expect(arrived, 4 * C * K, wanted)
    transfers.fetch_tokens(queries, q, token, count, head // group * K, arrived, wanted)
    transfers.fetch_tokens(keys, k, token, count, head // group * K, arrived, wanted)


@gluon.jit
def _between(table, stage, layout: gl.constexpr):
    """exp(G_i - G_j), which means nothing above the diagonal."""
    gap = table.down(stage, factors.G_HIGH, layout) - table.across(stage, factors.G_HIGH, layout)
    return gl.exp(gap + (table.down(stage, factors.G_LOW, layout) - table.across(stage, factors.G_LOW, layout)))


@gluon.jit
def _row_sums(x, layout: gl.constexpr):
    return gl.convert_layout(gl.sum(x, 1), gl.SliceLayout(1, layout))


@gluon.jit(do_not_specialize=["places", "T", "N", "HV", "group", "part", "bits"])
def native_gradients(
    q, k, v, U, dR, d_output, states, d_states, table, fade, dq, dk, dv, dg, db, offsets,
    v_stride, scale, places, T, N, HV, group, part, bits,
    V: gl.constexpr, ROWS: gl.constexpr, BLACKWELL: gl.constexpr,
):  # fmt: skip
    cores = tensor_cores(BLACKWELL)
    DECAYS: gl.constexpr = dg is not None
    SQUARE: gl.constexpr = cores.layout(C, C)
    WIDE: gl.constexpr = cores.layout(C, K)
    i, j = transfers.indices(C, C, SQUARE)

    buffers = values.room(V, True)
    d_out, u, d_r, state, d_state = buffers
    queries = transfers.room([C, K])
    keys = transfers.room([C, K])
    squares = transfers.room([_SQUARES, C, C])
    outgoing = squares._reinterpret(gl.bfloat16, [_SQUARES // 2, C, K], SWIZZLED)
    if DECAYS:
        from_row_on = transfers.room([C, C])
        from_row_on.store(ones_where(j >= i))
    table = transfers.staged_table(table, ROWS)
    arrived = transfers.barriers(2)

    sources = (d_output, U, dR, states, d_states)
    batch = (places, offsets, T, N, HV, part, bits)
    values.fetch(buffers, sources, table, 0, gl.program_id(0), batch, arrived.index(0), 1)
    _fetch_keys(queries, keys, q, k, gl.program_id(0), batch, group, arrived.index(1))
    stage = gl.to_tensor(0)
    for turn in tl.range(gl.program_id(0), places, gl.num_programs(0), disable_licm=True):
        chunk = values.locate(turn, batch)
        place, head, token, count = chunk
        following = turn + gl.num_programs(0)
        written = values.load_tokens(v, chunk, v_stride, V)

        mbarrier.wait(arrived.index(0), stage)
        d_a = cores.product(_WITH_Q, d_out, flipped(u))
        d_l = cores.product(_WITH_E, d_r, flipped(u))
        write = table.down(stage, factors.BETA, values.coalesced(V))
        d_beta = _row_sums(values.through_writes(d_r, written, write, dv, chunk, HV), SQUARE)
        d_e = cores.product(_D_E, d_r, state)
        d_q = cores.product(_D_Q, d_out, state)
        d_k = cores.product(_D_K, u, d_state)
        if DECAYS:
            d_whole = gl.sum(gl.sum(values.fade_terms(state, d_state, None, None, turn, 1), 1), 0)
            d_whole *= gl.load(fade + place * K)
        cores = cores.wait()
        d_q, d_k = cores.load(d_q), cores.load(d_k)
        transfers.reclaim(0)
        values.fetch(buffers, sources, table, stage ^ 1, following, batch, arrived.index(0), 1)

        mbarrier.wait(arrived.index(1), stage)

        # What came through the states.
        since = 1.0
        if DECAYS:
            since = gl.exp(table.down(stage, factors.G_HIGH, WIDE))
            d_q *= since
            d_k *= table.down(stage, factors.UNTIL, WIDE)
            d_since = _row_sums(d_q * queries.load(WIDE).to(gl.float32), SQUARE)
            d_until = _row_sums(d_k * keys.load(WIDE).to(gl.float32), SQUARE)
        q_norm = table.vector(stage, factors.Q_NORM, gl.SliceLayout(1, SQUARE))
        k_norm = table.vector(stage, factors.K_NORM, gl.SliceLayout(1, SQUARE))
        if DECAYS:
            d_since *= q_norm
            d_until *= k_norm
        beta = table.vector(stage, factors.BETA, gl.SliceLayout(1, SQUARE))
        d_e = cores.load(d_e) * -since
        d_erased = _row_sums(d_e * keys.load(WIDE).to(gl.float32), SQUARE) * k_norm
        d_beta += d_erased
        d_k += d_e * table.down(stage, factors.BETA, WIDE)
        if DECAYS:
            d_since += d_erased * beta

        # What came through the pairs.
        d_a = cores.load(d_a)
        d_l = -cores.load(d_l)
        kk = cores.product(_WITH_E, keys, flipped(keys))
        if DECAYS:
            qk = cores.product(_WITH_Q, queries, flipped(keys))
        between = _between(table, stage, SQUARE) if DECAYS else 1.0
        earlier_norm = table.across(stage, factors.K_NORM, SQUARE)
        d_a = gl.where(i >= j, d_a * between, 0.0)
        squares.index(_A_FOR_Q).store((d_a * earlier_norm).to(gl.bfloat16))
        squares.index(_A_FOR_K).store((d_a * q_norm[:, None]).to(gl.bfloat16))
        cores = cores.wait()
        if DECAYS:
            terms = d_a * cores.load(qk) * q_norm[:, None] * earlier_norm
        d_l = gl.where(i > j, d_l * between, 0.0)
        squares.index(_L_FOR_E).store((d_l * beta[:, None] * earlier_norm).to(gl.bfloat16))
        squares.index(_L_FOR_K).store((d_l * (beta * k_norm)[:, None]).to(gl.bfloat16))
        kk = cores.load(kk) * d_l * k_norm[:, None] * earlier_norm
        values.store_per_token(db, chunk, HV, d_beta + gl.sum(kk, 1))
        if DECAYS:
            terms += kk * beta[:, None]
            parts = halves(terms)
            for half in gl.static_range(2):
                flipped(squares.index(_TERMS + half)).store(parts[half])
        transfers.publish()

        d_q = cores.add(cores.seeded(_D_Q, d_q), squares.index(_A_FOR_Q), keys)
        d_k = cores.add(cores.seeded(_D_K, d_k), flipped(squares.index(_A_FOR_K)), queries)
        d_k = cores.add(d_k, squares.index(_L_FOR_E), keys)
        d_k = cores.add(d_k, flipped(squares.index(_L_FOR_K)), keys)
        if DECAYS:
            spanning = cores.product(_WITH_Q, from_row_on, flipped(squares.index(_TERMS)))
            spanning = cores.add(spanning, from_row_on, flipped(squares.index(_TERMS + 1)))
            d_since = gl.convert_layout(d_since, gl.SliceLayout(0, SQUARE))[None, :]
            d_until = gl.convert_layout(d_until, gl.SliceLayout(0, SQUARE))[None, :]
        cores = cores.wait()
        d_q, d_k = cores.load(d_q), cores.load(d_k)
        if DECAYS:
            d_g = gl.sum(gl.where(j < i, cores.load(spanning) + d_until, d_since), 1)
            values.store_per_token(dg, chunk, HV, d_g + d_whole)

        gl.thread_barrier()
        _fetch_keys(queries, keys, q, k, following, batch, group, arrived.index(1))
        outgoing.index(0).store((d_q * scale).to(gl.bfloat16))
        outgoing.index(1).store(d_k.to(gl.bfloat16))
        transfers.publish()
        transfers.send_tokens(outgoing.index(0), dq, token, count, head * K)
        transfers.send_tokens(outgoing.index(1), dk, token, count, head * K)
        stage ^= 1

    transfers.reclaim(0)
    cores.close()
    transfers.hold((d_out, u, d_r, state, d_state, queries, keys, squares, table.buffers, arrived))
