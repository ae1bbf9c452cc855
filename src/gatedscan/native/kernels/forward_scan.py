"""The delta rules' forward scan. `scanning` says how its work is divided.

The steps of a chunk depend on each other, so each product runs beside whatever arithmetic does not need it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gatedscan.native.kernels import scanning, transfers
from gatedscan.native.kernels.cores import tensor_cores
from gatedscan.native.kernels.rounding import rounded
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import factors, tiles
from gatedscan.portable.kernels.products import fits
from gatedscan.portable.kernels.scans import value_block

# Columns of tensor memory: three totals, then the operands.
_STATE = gl.constexpr(0)
_U = gl.constexpr(128)
_OUT = gl.constexpr(192)
_BEFORE = gl.constexpr(256)
_SPLIT = gl.constexpr(320)
_READ = gl.constexpr(384)
_WRITTEN = gl.constexpr(416)


@gluon.jit(do_not_specialize=["T", "HV", "scan_group", "part", "bits"])
def native_scan(
    Q, E, Kd, v, w, table, fade, pairs, initial, final, states, result, offsets, unit, T, HV, scan_group, part, bits,
    V: gl.constexpr, BV: gl.constexpr, ROWS: gl.constexpr, PLANES: gl.constexpr, CHANNEL_G: gl.constexpr,
    V_FIRST: gl.constexpr, BLACKWELL: gl.constexpr,
):  # fmt: skip
    """Given Q, `result` is the output. Given `states` instead, it is U, and each chunk's first state is stored."""
    cores = tensor_cores(BLACKWELL)
    BY_KEY: gl.constexpr = cores.layout(BV, K)
    BY_TOKEN: gl.constexpr = cores.layout(BV, C)
    OUTPUT: gl.constexpr = Q is not None
    SQUARES: gl.constexpr = PLANES if OUTPUT else PLANES - 1
    index, n, head, column = value_block(HV, V, BV)
    start, length, first, shelf = tiles.sequence_part(n, offsets, T, part, bits, C)
    steps = gl.cdiv(length, C)
    _, t = transfers.indices(BV, C, BY_TOKEN)

    keys = transfers.room([2, C, K])
    queries = transfers.room([2, C, K]) if OUTPUT else keys
    erasers = keys if E is None else transfers.room([2, C, K])
    values = transfers.room([2, C, BV])
    writes = values if w is None else transfers.room([2, C, BV])
    squares = transfers.room([2 * SQUARES, C, C])
    outgoing = transfers.room([C, BV])
    stored = outgoing if OUTPUT else transfers.room([BV, K])
    fades = gl.allocate_shared_memory(gl.float32, [2, K], table.layout)
    table = transfers.staged_table(table, ROWS)
    arrived = transfers.barriers(2)

    sources = (Q, E, Kd, v, w, pairs, fade)
    buffers = (queries, erasers, keys, values, writes, squares, fades)
    where = (start, length, first, HV, head, head // scan_group * K, head * V + column)
    scanning.fetch(sources, buffers, table, arrived, where, 0, 0, steps > 0, PLANES)
    if initial is None:
        state = gl.zeros([BV, K], gl.float32, BY_KEY)
    else:
        state = gl.load(scanning.state_pointers(initial, index, column, V, BV, V_FIRST, BY_KEY)).to(gl.float32)

    for step in range(steps):
        stage = step & 1
        transfers.reclaim(1)  # The last result may still be on its way.
        if OUTPUT:
            before = cores.operand(_BEFORE, rounded(state))
        else:
            before = stored
            stored.store(rounded(state))
            transfers.publish()
            transfers.send_matrix(stored, states, ((shelf + step) * HV + head) * V + column)
        if BV == V:
            scanning.fetch(sources, buffers, table, arrived, where, step + 1, stage ^ 1, step + 1 < steps, PLANES)

        mbarrier.wait(arrived.index(stage), step >> 1 & 1)
        held = cores.product(_U, before, flipped(erasers.index(stage)))
        if OUTPUT:
            out = cores.product(_OUT, before, flipped(queries.index(stage)))
        if BV < V:
            scanning.fetch(sources, buffers, table, arrived, where, step + 1, stage ^ 1, step + 1 < steps, PLANES)
        fresh = flipped(values.index(stage)).load(BY_TOKEN).to(gl.float32)
        if w is not None:
            fresh *= flipped(writes.index(stage)).load(BY_TOKEN).to(gl.float32)
        if fade is not None:
            state *= fades.index(stage).load(gl.SliceLayout(0, BY_KEY))[None, :]
        total = cores.seeded(_STATE, state)  # On Blackwell, this frees its registers.
        cores = cores.wait()
        held = cores.load(held)
        if not CHANNEL_G:
            held *= table.across(stage, factors.TO_E, BY_TOKEN)
        fresh -= held
        if w is None:
            fresh *= table.across(stage, factors.BETA, BY_TOKEN)

        if OUTPUT:
            out = cores.load(out)
            sound = fits(fresh, gl.bfloat16)
            fresh = gl.where(sound, fresh, 0.0)
        high = flipped(squares.index((stage + 1) * SQUARES - 2))
        low = flipped(squares.index((stage + 1) * SQUARES - 1))
        u = scanning.times_inverse(cores, _U, _SPLIT, fresh, high, low)
        if OUTPUT:
            out *= unit if CHANNEL_G else unit * table.across(stage, factors.TO_Q, BY_TOKEN)
            poison = gl.where(sound, 0.0, float("nan"))
        cores = cores.wait()
        u = cores.load(u)

        if OUTPUT:
            # From a value channel's first overflow on, the results are NaN. Earlier ones must not feel it.
            u += poison
            sound = fits(u, gl.bfloat16)
            read = cores.operand(_READ, rounded(gl.where(sound, u, 0.0)))
            overflow = gl.min(gl.where(sound, C, t), 1)[:, None]
            out = cores.add(cores.seeded(_OUT, out), read, flipped(squares.index(stage * SQUARES)))
            kept = u * gl.where(overflow < C, float("nan"), 1.0)
        else:
            kept = u
        if not CHANNEL_G:
            kept *= table.across(stage, factors.TO_KD, BY_TOKEN)
        kept = cores.operand(_WRITTEN, rounded(kept))
        if OUTPUT:
            cores = cores.wait()
            u = cores.load(out)
        total = cores.add(total, kept, keys.index(stage))

        if OUTPUT:
            u = gl.where(t < overflow, u, float("nan"))
        transfers.reclaim(0 if OUTPUT else 1)
        flipped(outgoing).store(rounded(u))
        transfers.publish()
        transfers.send_tokens(outgoing, result, start + step * C, gl.minimum(length - step * C, C), head * V + column)
        cores = cores.wait()
        state = cores.load(total)

    transfers.reclaim(0)
    cores.close()
    transfers.hold((stored, outgoing))
    if final is not None:
        gl.store(scanning.state_pointers(final, index, column, V, BV, V_FIRST, BY_KEY), state)
