"""Linear attention and SSD, whose output and three large gradients are each one sweep along the sequence:

    result = a (x S) + (D x y^T) z        S = fade S + y^T (b z)

            x     y     z     in time      a               b
    o       q     k     v     forwards     exp(G)          exp(G_C - G)
    dq      dO    v     k     forwards     exp(G)          exp(G_C - G)
    dk      v     dO    q     backwards    exp(G_C - G)    exp(G)
    dv      k     q     dO    backwards    exp(G_C - G)    exp(G)

D is the decay between two tokens. A program takes one of the `segments` of a head. It holds the whole state, transposed
as in `portable.kernels.scans`, which also says what `unit` is. TMA fills one of two stages while the other is used.

No chunk's state goes through memory, but for the S . dS in SSD's dg: dq's sweep leaves S for dk's. Under weak decay
that term is nearly all of dg, and bfloat16 would blur it. So S is kept in float16, with a factor for each row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gatedscan.native.kernels import segments, transfers
from gatedscan.native.kernels import shares as dg
from gatedscan.native.kernels.cores import tensor_cores
from gatedscan.native.kernels.rounding import halves, ones_where, rounded, widened
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import factors

# Columns of tensor memory: four totals, then the operands.
_STATE = gl.constexpr(0)
_OUT = gl.constexpr(128)
_PAIRS = gl.constexpr(192)
_TERMS = gl.constexpr(256)
_BEFORE = gl.constexpr(320)
_WRITTEN = gl.constexpr(384)

_LARGEST = gl.constexpr(2.0**15)  # of a kept state's numbers


@gluon.jit
def _fetch(sources, buffers, table, states, kept, arrived, where, done, BACKWARDS: gl.constexpr):
    """Starts to load the chunk that comes after `done` others, if one does. Backwards, so is its kept state."""
    start, length, first, HV, head, columns = where
    MEETS: gl.constexpr = states is not None and BACKWARDS
    wanted = done * C < length
    step = gl.cdiv(length, C) - 1 - done if BACKWARDS else done
    stage, place = done & 1, (first + step) * HV + head
    arrived = arrived.index(stage)
    INNER: gl.constexpr = buffers[0].shape[2]
    WIDTH: gl.constexpr = buffers[2].shape[2]
    NUMBERS: gl.constexpr = C * (2 * INNER + (len(sources) - 2) * WIDTH) + (WIDTH * INNER if MEETS else 0)
    mbarrier.expect(arrived, 2 * NUMBERS + (0 if table is None else table.bytes), wanted)
    token, count = start + step * C, gl.minimum(length - step * C, C)
    for i in gl.static_range(len(sources)):
        transfers.fetch_tokens(buffers[i].index(stage), sources[i], token, count, columns[i], arrived, wanted)
    if MEETS:
        transfers.fetch_matrix(kept.index(stage), states, place * WIDTH, arrived, wanted)
    if table is not None:
        table.fetch(stage, place, arrived, wanted)


@gluon.jit
def _decays(table, stage, layout: gl.constexpr, BACKWARDS: gl.constexpr):
    """Between a row's token and a column's. It means nothing where the column's does not read the row's."""
    gap = table.across(stage, factors.G_HIGH, layout) - table.down(stage, factors.G_HIGH, layout)
    gap += table.across(stage, factors.G_LOW, layout) - table.down(stage, factors.G_LOW, layout)
    return gl.exp(-gap if BACKWARDS else gap)


@gluon.jit
def _share(shares, x):
    gl.store(shares + gl.arange(0, x.shape[0], x.type.layout), x)


@gluon.jit(do_not_specialize=["T", "N", "HV", "x_group", "y_group", "z_group", "own_group"])
def native_sweep(
    x, y, z, own, result, states, table, fade, outer, marks, shares, offsets, scale, power, unit, T, N, HV,
    x_group, y_group, z_group, own_group, INNER: gl.constexpr, WIDTH: gl.constexpr, SEGMENT: gl.constexpr,
    ROWS: gl.constexpr, BY_ROW: gl.constexpr, BACKWARDS: gl.constexpr, BLACKWELL: gl.constexpr,
):  # fmt: skip
    """x and y have INNER channels, and z WIDTH. `outer` has the states at the sequences' ends, and `marks` the others.

    The shares of dg need `own`, the input whose gradient the result is, or the kept `states`, or both.
    """
    n, head, start, length, first, opens, closes = segments.locate(offsets, T, N, HV, SEGMENT)
    cores = tensor_cores(BLACKWELL)
    STATE: gl.constexpr = cores.layout(WIDTH, INNER)
    BY_TOKEN: gl.constexpr = cores.layout(WIDTH, C)
    SQUARE: gl.constexpr = cores.layout(C, C)
    DECAYS: gl.constexpr = table is not None
    KEEPS: gl.constexpr = states is not None and not BACKWARDS
    MEETS: gl.constexpr = states is not None and BACKWARDS
    SPANS: gl.constexpr = own is not None and BACKWARDS
    steps = gl.cdiv(length, C)
    i, j = transfers.indices(C, C, SQUARE)

    xs, ys, zs = transfers.room([2, C, INNER]), transfers.room([2, C, INNER]), transfers.room([2, C, WIDTH])
    sources, buffers = (x, y, z), (xs, ys, zs)
    columns = (head // x_group * INNER, head // y_group * INNER, head // z_group * WIDTH)
    if own is not None:
        owns = transfers.room([2, C, WIDTH])
        sources, buffers, columns = sources + (own,), buffers + (owns,), columns + (head // own_group * WIDTH,)
    outgoing = transfers.room([C, WIDTH])
    kept = outgoing if states is None else transfers.room([2 if MEETS else 1, WIDTH, INNER])
    squares = transfers.room([4 if SPANS else 1, C, C])  # the pairs, their terms in two halves, and a mask
    if SPANS:
        squares.index(3).store(ones_where(j >= i))
    if DECAYS:
        table = transfers.staged_table(table, ROWS)
    arrived = transfers.barriers(2)
    where = (start, length, first, HV, head, columns)
    _fetch(sources, buffers, table, states, kept, arrived, where, gl.to_tensor(0), BACKWARDS)

    row, column = transfers.indices(WIDTH, INNER, STATE)
    within = row * INNER + column if BY_ROW else row + column * WIDTH
    state = gl.zeros([WIDTH, INNER], gl.float32, STATE)
    if steps > 0:
        if not (closes if BACKWARDS else opens):
            here = segments.mark(start + length if BACKWARDS else start, SEGMENT)
            state = gl.load(marks + (here * HV + head) * (WIDTH * INNER) + within)
        elif outer is not None:
            state = gl.load(outer + (n * HV + head) * (WIDTH * INNER) + within).to(gl.float32)
            if BACKWARDS:
                state /= unit

    for done in range(steps):
        step = steps - 1 - done if BACKWARDS else done
        stage, place = done & 1, (first + step) * HV + head
        if DECAYS:
            faded = gl.load(fade + place * K)
        transfers.reclaim(1)  # The last result may still be on its way.
        _fetch(sources, buffers, table, states, kept, arrived, where, done + 1, BACKWARDS)
        if shares is not None:
            mine = shares + place * dg.SIZE
        if KEEPS:
            factor = gl.maximum(gl.max(gl.abs(state), 1) * (1 / _LARGEST), 2.0**-126)
            _share(mine + dg.RANGE, factor)
            kept.index(0).store((state * (1 / factor)[:, None]).to(gl.float16).to(gl.bfloat16, bitcast=True))
        before = cores.operand(_BEFORE, rounded(state))

        mbarrier.wait(arrived.index(stage), done >> 1 & 1)
        pairs = cores.product(_PAIRS, ys.index(stage), flipped(xs.index(stage)))
        out = cores.product(_OUT, before, flipped(xs.index(stage)))
        if SPANS:
            terms = cores.product(_TERMS, zs.index(stage), flipped(owns.index(stage)))
        if MEETS:
            earlier = kept.index(stage).load(STATE).to(gl.float16, bitcast=True).to(gl.float32)
            _share(mine + dg.WHOLE, gl.sum(earlier * state, 1) * (faded * unit))
        if DECAYS:
            state *= faded
            weights = _decays(table, stage, SQUARE, BACKWARDS) * scale
        else:
            weights = scale
        total = cores.seeded(_STATE, state)  # On Blackwell, this frees its registers.
        cores = cores.wait()
        pairs = gl.where(i >= j if BACKWARDS else i <= j, cores.load(pairs) * weights, 0.0)
        squares.index(0).store(rounded(pairs))
        if SPANS:
            parts = halves(pairs * cores.load(terms))
            squares.index(1).store(parts[0])
            squares.index(2).store(parts[1])
        out = cores.load(out)
        written = flipped(zs.index(stage))
        if DECAYS:
            out *= unit * table.across(stage, factors.UNTIL if BACKWARDS else factors.TO_Q, BY_TOKEN)
            b = table.across(stage, factors.TO_Q if BACKWARDS else factors.UNTIL, BY_TOKEN)
        else:
            out *= unit if BACKWARDS else scale
            b = power
        if own is not None:
            through = out * widened(flipped(owns.index(stage)).load(BY_TOKEN))
            _share(mine + (dg.UNTIL if BACKWARDS else dg.SINCE), gl.sum(through, 0))
        if DECAYS or BACKWARDS:
            written = cores.operand(_WRITTEN, rounded(widened(written.load(BY_TOKEN)) * b))
        transfers.publish()
        if KEEPS:
            transfers.send_matrix(kept.index(0), states, place * WIDTH)

        out = cores.add(cores.seeded(_OUT, out), flipped(zs.index(stage)), squares.index(0))
        if SPANS:
            terms = cores.add(
                cores.product(_TERMS, squares.index(3), squares.index(1)), squares.index(3), squares.index(2)
            )
        total = cores.add(total, written, ys.index(stage))
        transfers.reclaim(1 if KEEPS else 0)
        cores = cores.wait()
        flipped(outgoing).store(rounded(cores.load(out)))
        transfers.publish()
        transfers.send_tokens(outgoing, result, start + step * C, gl.minimum(length - step * C, C), head * WIDTH)
        if SPANS:
            _share(mine + dg.PAIRS, gl.sum(gl.where(j < i, cores.load(terms), 0.0), 1))
        state = cores.load(total)

    transfers.reclaim(0)
    cores.close()
    transfers.hold((kept, outgoing))
