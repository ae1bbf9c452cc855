"""What the two scans share. `portable.kernels.scans` has the equations, and the meaning of `unit`.

A program takes BV value channels of one head of one sequence, and holds the state as [BV, K]. While it works on a
chunk, TMA fetches the next into the other of two stages, and stores the last results.

Programs share a head only if they are few. Then a step's latency sets the pace, not the memory, and the fetch is put
off until the step's first products are running.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from gatedscan.native.kernels import transfers
from gatedscan.native.kernels.rounding import halves
from gatedscan.native.kernels.transfers import C, K


@gluon.jit
def state_pointers(base, index, column, V: gl.constexpr, BV: gl.constexpr, V_FIRST: gl.constexpr, layout):
    i, j = transfers.indices(BV, K, layout)
    within = (column + i) * K + j if V_FIRST else column + i + j * V
    return base + index.to(gl.int64) * (K * V) + within


@gluon.jit
def fetch(sources, buffers, table, arrived, where, step, stage, wanted, PLANES: gl.constexpr):
    """Starts to load a step's chunk. X and W have value channels, and `squares` has room for the last few planes."""
    Q, E, Kd, X, W, pairs, fade = sources
    queries, erasers, keys, xs, ws, squares, fades = buffers
    start, length, first, HV, head, key_column, value_column = where
    token = start + step * C
    count = gl.minimum(length - step * C, C)
    place = (first + step) * HV + head
    arrived = arrived.index(stage)

    SQUARES: gl.constexpr = squares.shape[0] // 2
    BY_KEY: gl.constexpr = 1 + (0 if Q is None else 1) + (0 if E is None else 1)
    TILES: gl.constexpr = BY_KEY * K + (1 if W is None else 2) * xs.shape[2] + SQUARES * C
    mbarrier.expect(arrived, 2 * C * TILES + table.bytes + (0 if fade is None else 4 * K), wanted)
    transfers.fetch_tokens(keys.index(stage), Kd, token, count, key_column, arrived, wanted)
    transfers.fetch_tokens(xs.index(stage), X, token, count, value_column, arrived, wanted)
    if Q is not None:
        transfers.fetch_tokens(queries.index(stage), Q, token, count, key_column, arrived, wanted)
    if E is not None:
        transfers.fetch_tokens(erasers.index(stage), E, token, count, key_column, arrived, wanted)
    if W is not None:
        transfers.fetch_tokens(ws.index(stage), W, token, count, value_column, arrived, wanted)
    for plane in gl.static_range(SQUARES):
        row = (place * PLANES + (PLANES - SQUARES + plane)) * C
        transfers.fetch_matrix(squares.index(stage * SQUARES + plane), pairs, row, arrived, wanted)
    table.fetch(stage, place, arrived, wanted)
    if fade is not None:
        tma.async_copy_global_to_shared(fade, [place.to(gl.int32) * K], arrived, fades.index(stage), wanted)


@gluon.jit
def times_inverse(cores, AT: gl.constexpr, HALVES_AT: gl.constexpr, x, high, low):
    """Starts x @ T, with both in two halves."""
    x_high, x_low = halves(x)
    x_high = cores.operand(HALVES_AT, x_high)
    x_low = cores.operand(HALVES_AT + C // 2, x_low)
    total = cores.product(AT, x_high, low)
    total = cores.add(total, x_low, high)
    return cores.add(total, x_high, high)
