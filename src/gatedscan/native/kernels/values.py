"""What both chunk stages do on the side of the value channels: fetch a chunk's tiles, and the plain sums.

The chunk stages are persistent: a program takes every so-manyth chunk, and fetches the next one's tiles as soon as it
has used this one's. Its turn is the index of its states. An idle one counts as a chunk of no tokens, whose stores are
all left out. U and dR are whole in shared memory before anything is stored, so dq and dv may take their place.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gatedscan.native.kernels import transfers
from gatedscan.native.kernels.rounding import widened
from gatedscan.native.kernels.transfers import C, K
from gatedscan.portable.kernels import tiles

_BAND = gl.constexpr(16)  # rows that eight warps read at once


@gluon.constexpr_function
def coalesced(width):
    """For eight warps, and rows of this width: a thread takes eight neighbours."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [8, 1], [1, 0])


@gluon.jit
def locate(turn, batch):
    """A chunk's place, head, first token and count of tokens. Past the last chunk, the last one's."""
    places, offsets, T, N, HV, part, bits = batch
    place, head, token, count = tiles.chunk_at(gl.minimum(turn, places - 1), offsets, T, N, HV, part, bits, C)
    return place.to(gl.int32), head, gl.where(count > 0, token, 0).to(gl.int32), count


@gluon.jit
def _at(tensor, chunk, stride, WIDTH: gl.constexpr):
    """The address of a chunk's first token, where tokens lie `stride` apart and a head has WIDTH channels."""
    _, head, token, _ = chunk
    return tensor + (token.to(gl.int64) * stride + head * WIDTH)


@gluon.jit
def room(V: gl.constexpr, ERASE: gl.constexpr):
    """For dO, U, dR, the chunk's first state, and its last state's gradient."""
    d_out = transfers.room([C, V])
    u = transfers.room([C, V])
    d_r = transfers.room([C, V]) if ERASE else u
    return d_out, u, d_r, transfers.room([V, K]), transfers.room([V, K])


@gluon.jit
def fetch(buffers, sources, table, stage, turn, batch, arrived, HALVES: gl.constexpr):
    """Starts to load the chunk whose turn this is, if there is one."""
    d_out, u, d_r, state, d_state = buffers
    d_output, U, dR, states, d_states = sources
    wanted = turn < batch[0]
    place, head, token, count = locate(turn, batch)
    V: gl.constexpr = u.shape[1]
    mbarrier.expect(arrived, 2 * V * ((2 if dR is None else 3) * C + 2 * K) + table.bytes, wanted)
    transfers.fetch_tokens(d_out, d_output, token, count, head * V, arrived, wanted)
    transfers.fetch_tokens(u, U, token, count, head * V, arrived, wanted)
    if dR is not None:
        transfers.fetch_tokens(d_r, dR, token, count, head * V, arrived, wanted)
    transfers.fetch_matrix(state, states, turn * (HALVES * V), arrived, wanted)
    transfers.fetch_matrix(d_state, d_states, turn * (HALVES * V), arrived, wanted)
    table.fetch(stage, place, arrived, wanted)


@gluon.jit
def load_tokens(tensor, chunk, stride, WIDTH: gl.constexpr):
    i, j = transfers.indices(C, WIDTH, coalesced(WIDTH))
    return gl.load(_at(tensor, chunk, stride, WIDTH) + (i * stride + j), mask=i < chunk[3], other=0.0)


@gluon.jit
def store_tokens(tensor, chunk, HV, tile):
    WIDTH: gl.constexpr = tile.shape[1]
    i, j = transfers.indices(C, WIDTH, gl.constexpr(tile.type.layout))
    pointers = _at(tensor, chunk, HV * WIDTH, WIDTH) + (i * (HV * WIDTH) + j)
    gl.store(pointers, tile.to(tensor.dtype.element_ty), mask=i < chunk[3])


@gluon.jit
def store_per_token(tensor, chunk, HV, x):
    i = gl.arange(0, C, x.type.layout)
    gl.store(_at(tensor, chunk, HV, 1) + i * HV, x.to(tensor.dtype.element_ty), mask=i < chunk[3])


@gluon.jit
def through_writes(d_r, v, write, dv, chunk, HV):
    """Stores dv = w dR, and returns dw = v dR."""
    d_r = widened(d_r.load(v.type.layout))
    store_tokens(dv, chunk, HV, d_r * write.to(gl.float32))
    return d_r * widened(v)


@gluon.jit
def fade_terms(state, d_state, lost, d_lost, turn, HALVES: gl.constexpr):
    """[_BAND, K], whose sum down the rows is that of S dS over the values. `lost` holds the states' second halves."""
    V: gl.constexpr = state.shape[0]
    i, j = transfers.indices(_BAND, K, coalesced(K))
    terms = gl.zeros([_BAND, K], gl.float32, coalesced(K))
    for row in gl.static_range(0, V, _BAND):
        before = widened(state.slice(row, _BAND).load(coalesced(K)))
        d_after = widened(d_state.slice(row, _BAND).load(coalesced(K)))
        if HALVES == 2:
            start = ((2 * turn + 1) * V + row).to(gl.int64) * K
            before += widened(gl.load(lost + start + (i * K + j)))
            d_after += widened(gl.load(d_lost + start + (i * K + j)))
        terms += before * d_after
    return terms
