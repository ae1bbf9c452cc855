"""The reverse-state scan. `portable.kernels.scans` has the equations, and the meaning of `unit`.

A program takes BV value channels of one head of one sequence, and holds dS as [BV, K]. While it works on a chunk, TMA
fetches the one before into the other of two stages, and stores the last results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from gatedscan.native.kernels import transfers
from gatedscan.native.kernels.cores import tensor_cores
from gatedscan.native.kernels.rounding import halves
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import factors, tiles
from gatedscan.portable.kernels.scans import value_block

# Columns of tensor memory: three totals, then four operands.
_STATE = gl.constexpr(0)
_CARRIED = gl.constexpr(128)
_LOCAL = gl.constexpr(192)
_D_OUT = gl.constexpr(256)
_HIGH = gl.constexpr(288)
_LOW = gl.constexpr(320)
_ERASED = gl.constexpr(352)


@gluon.jit
def _state_pointers(base, index, column, V: gl.constexpr, BV: gl.constexpr, V_FIRST: gl.constexpr, layout):
    i, j = transfers.indices(BV, K, layout)
    within = (column + i) * K + j if V_FIRST else column + i + j * V
    return base + index.to(gl.int64) * (K * V) + within


@gluon.jit
def _fetch(sources, buffers, table, arrived, where, step, stage, PLANES: gl.constexpr):
    """Starts to load a step's chunk, if there is one."""
    Q, E, Kd, d_output, pairs, fade = sources
    queries, erasers, keys, d_outs, squares, fades = buffers
    start, length, first, HV, head, key_column, value_column = where
    token = start + step * C
    count = gl.minimum(length - step * C, C)
    place = (first + step) * HV + head
    wanted = step >= 0
    arrived = arrived.index(stage)

    TILES: gl.constexpr = (2 if E is None else 3) * K + d_outs.shape[2] + PLANES * C
    mbarrier.expect(arrived, 2 * C * TILES + table.bytes + (0 if fade is None else 4 * K), wanted)
    transfers.fetch_tokens(keys.index(stage), Kd, token, count, key_column, arrived, wanted)
    transfers.fetch_tokens(d_outs.index(stage), d_output, token, count, value_column, arrived, wanted)
    transfers.fetch_tokens(queries.index(stage), Q, token, count, key_column, arrived, wanted)
    if E is not None:
        transfers.fetch_tokens(erasers.index(stage), E, token, count, key_column, arrived, wanted)
    for plane in gl.static_range(PLANES):
        row = (place * PLANES + plane) * C
        transfers.fetch_matrix(squares.index(stage * PLANES + plane), pairs, row, arrived, wanted)
    table.fetch(stage, place, arrived, wanted)
    if fade is not None:
        tma.async_copy_global_to_shared(fade, [place.to(gl.int32) * K], arrived, fades.index(stage), wanted)


@gluon.jit
def _times_inverse(cores, x, high, low):
    """x @ T, with both in two halves."""
    x_high, x_low = halves(x)
    x_high = cores.operand(_HIGH, x_high)
    x_low = cores.operand(_LOW, x_low)
    total = cores.product(_CARRIED, x_high, low)
    total = cores.add(total, x_low, high)
    total = cores.add(total, x_high, high)
    cores = cores.wait()
    return cores, cores.load(total)


@gluon.jit(do_not_specialize=["T", "HV", "scan_group", "part", "bits"])
def native_reverse_scan(
    Q, E, Kd, table, fade, pairs, d_output, d_final, d_initial, d_states, dR, offsets,
    unit, final_unit, initial_unit, T, HV, scan_group, part, bits,
    V: gl.constexpr, BV: gl.constexpr, ROWS: gl.constexpr, PLANES: gl.constexpr, HALVES: gl.constexpr,
    CHANNEL_G: gl.constexpr, CHANNEL_B: gl.constexpr, ERASE: gl.constexpr, V_FIRST: gl.constexpr,
    BLACKWELL: gl.constexpr,
):  # fmt: skip
    """Writes dR, which is dv where nothing is erased, and the gradient of each chunk's last state."""
    cores = tensor_cores(BLACKWELL)
    BY_KEY: gl.constexpr = cores.layout(BV, K)
    BY_TOKEN: gl.constexpr = cores.layout(BV, C)
    index, n, head, column = value_block(HV, V, BV)
    start, length, first, shelf = tiles.sequence_part(n, offsets, T, part, bits, C)
    steps = gl.cdiv(length, C)

    queries = transfers.room([2, C, K])
    keys = transfers.room([2, C, K])
    erasers = keys if E is None else transfers.room([2, C, K])
    d_outs = transfers.room([2, C, BV])
    squares = transfers.room([2 * PLANES, C, C])
    rounded = transfers.room([HALVES, BV, K])
    outgoing = transfers.room([C, BV])
    fades = gl.allocate_shared_memory(gl.float32, [2, K], table.layout)
    table = transfers.staged_table(table, ROWS)
    arrived = transfers.barriers(2)

    sources = (Q, E, Kd, d_output, pairs, fade)
    buffers = (queries, erasers, keys, d_outs, squares, fades)
    where = (start, length, first, HV, head, head // scan_group * K, head * V + column)
    _fetch(sources, buffers, table, arrived, where, steps - 1, 0, PLANES)
    if d_final is None:
        d_state = gl.zeros([BV, K], gl.float32, BY_KEY)
    else:
        d_state = gl.load(_state_pointers(d_final, index, column, V, BV, V_FIRST, BY_KEY)).to(gl.float32) / final_unit

    for done in range(steps):
        step = steps - 1 - done
        stage = done & 1
        transfers.reclaim(1)  # dR may still be on its way.
        _fetch(sources, buffers, table, arrived, where, step - 1, stage ^ 1, PLANES)
        parts = halves(d_state * unit)
        for half in gl.static_range(HALVES):
            rounded.index(half).store(parts[half])
        transfers.publish()
        for half in gl.static_range(HALVES):
            row = (((shelf + step) * HV + head) * HALVES + half) * V + column
            transfers.send_matrix(rounded.index(half), d_states, row)

        mbarrier.wait(arrived.index(stage), done >> 1 & 1)
        d_out = flipped(d_outs.index(stage))
        carried = cores.product(_CARRIED, rounded.index(0), flipped(keys.index(stage)))
        if CHANNEL_G:
            carried = cores.add(carried, d_out, squares.index(stage * PLANES))
        else:
            local = cores.product(_LOCAL, d_out, squares.index(stage * PLANES))
            d_out = d_out.load(BY_TOKEN).to(gl.float32) * table.across(stage, factors.TO_Q, BY_TOKEN)
            d_out = cores.operand(_D_OUT, d_out)
        if fade is not None:
            d_state *= fades.index(stage).load(gl.SliceLayout(0, BY_KEY))[None, :]
        cores = cores.wait()
        d_r = cores.load(carried)
        if not CHANNEL_G:
            d_r = d_r * table.across(stage, factors.TO_KD, BY_TOKEN) + cores.load(local)

        total = cores.add(cores.seeded(_STATE, d_state), d_out, queries.index(stage))
        if ERASE:
            inverse = stage * PLANES + 1
            cores, d_r = _times_inverse(cores, d_r, squares.index(inverse), squares.index(inverse + 1))
            weight = -1 / unit
            if not CHANNEL_B:
                weight *= table.across(stage, factors.BETA, BY_TOKEN)
            if not CHANNEL_G:
                weight *= table.across(stage, factors.TO_E, BY_TOKEN)
            total = cores.add(cores.resumed(total), cores.operand(_ERASED, d_r * weight), erasers.index(stage))

        transfers.reclaim(HALVES)
        flipped(outgoing).store(d_r.to(gl.bfloat16))
        transfers.publish()
        transfers.send_tokens(outgoing, dR, start + step * C, gl.minimum(length - step * C, C), head * V + column)
        cores = cores.wait()
        d_state = cores.load(total)

    transfers.reclaim(0)
    cores.close()
    transfers.hold((rounded, outgoing))
    if d_initial is not None:
        pointers = _state_pointers(d_initial, index, column, V, BV, V_FIRST, BY_KEY)
        gl.store(pointers, (d_state * initial_unit).to(d_initial.dtype.element_ty))
