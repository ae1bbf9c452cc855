"""The reverse-state scan. `scanning` says how its work is divided."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gatedscan.native.kernels import scanning, transfers
from gatedscan.native.kernels.cores import tensor_cores
from gatedscan.native.kernels.rounding import halves
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import factors, tiles
from gatedscan.portable.kernels.scans import value_block

# Columns of tensor memory: three totals, then the operands.
_STATE = gl.constexpr(0)
_CARRIED = gl.constexpr(128)
_LOCAL = gl.constexpr(192)
_D_OUT = gl.constexpr(256)
_SPLIT = gl.constexpr(288)
_ERASED = gl.constexpr(352)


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

    sources = (Q, E, Kd, d_output, None, pairs, fade)
    buffers = (queries, erasers, keys, d_outs, d_outs, squares, fades)
    where = (start, length, first, HV, head, head // scan_group * K, head * V + column)
    scanning.fetch(sources, buffers, table, arrived, where, steps - 1, 0, steps > 0, PLANES)
    if d_final is None:
        d_state = gl.zeros([BV, K], gl.float32, BY_KEY)
    else:
        pointers = scanning.state_pointers(d_final, index, column, V, BV, V_FIRST, BY_KEY)
        d_state = gl.load(pointers).to(gl.float32) / final_unit

    for done in range(steps):
        step = steps - 1 - done
        stage = done & 1
        transfers.reclaim(1)  # dR may still be on its way.
        if BV == V:
            scanning.fetch(sources, buffers, table, arrived, where, step - 1, stage ^ 1, step > 0, PLANES)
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
        if BV < V:
            scanning.fetch(sources, buffers, table, arrived, where, step - 1, stage ^ 1, step > 0, PLANES)
        if fade is not None:
            d_state *= fades.index(stage).load(gl.SliceLayout(0, BY_KEY))[None, :]
        cores = cores.wait()
        d_r = cores.load(carried)
        if not CHANNEL_G:
            d_r = d_r * table.across(stage, factors.TO_KD, BY_TOKEN) + cores.load(local)

        total = cores.add(cores.seeded(_STATE, d_state), d_out, queries.index(stage))
        if ERASE:
            inverse = stage * PLANES + 1
            high, low = squares.index(inverse), squares.index(inverse + 1)
            carried = scanning.times_inverse(cores, _CARRIED, _SPLIT, d_r, high, low)
            cores = cores.wait()
            d_r = cores.load(carried)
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
        pointers = scanning.state_pointers(d_initial, index, column, V, BV, V_FIRST, BY_KEY)
        gl.store(pointers, (d_state * initial_unit).to(d_initial.dtype.element_ty))
