"""Tiles between global and shared memory, by TMA.

Every bfloat16 tile has the 128-byte swizzle (see `portable.plan`). A tensor of tokens comes as a ragged descriptor
(see `native.descriptors`), so the hardware fills a chunk's missing tokens with zeros, and leaves them out of a store.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.language.core import _aggregate as aggregate
from triton.tools.ragged_tma import to_ragged_indices

from gatedscan.portable.kernels import factors

C = gl.constexpr(64)  # tokens in a chunk
K = gl.constexpr(128)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def room(shape: gl.constexpr):
    """For one tile, or with a leading size for several."""
    return gl.allocate_shared_memory(gl.bfloat16, shape, SWIZZLED)


@gluon.jit
def hold(buffers):
    """Triton gives a buffer's room away after its last use, though TMA may still be at work there."""
    for i in gl.static_range(len(buffers)):
        buffers[i]._keep_alive()


@gluon.jit
def barriers(COUNT: gl.constexpr):
    found = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(found.index(i), count=1)
    publish()
    return found


@gluon.jit
def publish():
    """Shows every thread's stores in shared memory to the tensor cores and to TMA."""
    fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def reclaim(PENDING: gl.constexpr):
    """Returns once all warps are here, and all TMA stores but the last few have read their buffers."""
    tma.store_wait(PENDING)
    gl.thread_barrier()


@gluon.jit
def flipped(tile):
    return tile.permute((1, 0))


@gluon.jit
def _as_box(tile, tensor):
    return tile._reinterpret(tensor.dtype, tensor.block_shape, tensor.layout)


@gluon.jit
def fetch_tokens(tile, tensor, token, count, column, arrived, wanted):
    outer, middle, row = to_ragged_indices(token.to(gl.int32), count, 0)
    tma.async_copy_global_to_shared(tensor, [outer, middle, row, column], arrived, _as_box(tile, tensor), wanted)


@gluon.jit
def send_tokens(tile, tensor, token, count, column):
    outer, middle, row = to_ragged_indices(token.to(gl.int32), count, 0)
    tma.async_copy_shared_to_global(tensor, [outer, middle, row, column], _as_box(tile, tensor))


@gluon.jit
def fetch_matrix(tile, tensor, row, arrived, wanted):
    tma.async_copy_global_to_shared(tensor, [row.to(gl.int32), 0], arrived, tile, wanted)


@gluon.jit
def send_matrix(tile, tensor, row):
    tma.async_copy_shared_to_global(tensor, [row.to(gl.int32), 0], tile)


@gluon.constexpr_function
def count_below(rows, row):
    """How many of a set of rows, given as bits, come before this one."""
    return (rows & ((1 << row) - 1)).bit_count()


@aggregate
class Table:
    """The rows of `factors`' table that a kernel reads, for two chunks."""

    tensor: tma.tensor_descriptor
    buffers: gl.shared_memory_descriptor
    rows: gl.constexpr
    bytes: gl.constexpr

    @gluon.constexpr_function
    def __init__(self, tensor, buffers, rows):
        self.tensor = tensor
        self.buffers = buffers
        self.rows = gl.constexpr(rows)
        self.bytes = gl.constexpr(rows.bit_count() * C.value * 4)

    @gluon.jit
    def buffer(self, stage, ROW: gl.constexpr):
        gl.static_assert(self.rows >> ROW & 1 == 1, "the plan does not fetch this row")
        return self.buffers.index(stage + 2 * count_below(self.rows, ROW))

    @gluon.jit
    def fetch(self, stage, place, arrived, wanted):
        for ROW in gl.static_range(factors.ROWS):
            if self.rows >> ROW & 1:
                start = (place.to(gl.int32) * factors.ROWS + ROW) * C
                tma.async_copy_global_to_shared(self.tensor, [start], arrived, self.buffer(stage, ROW), wanted)

    @gluon.jit
    def vector(self, stage, ROW: gl.constexpr, layout: gl.constexpr):
        return self.buffer(stage, ROW).load(layout)

    @gluon.jit
    def down(self, stage, ROW: gl.constexpr, layout: gl.constexpr):
        """As [C, 1], for a tile with a token in each row."""
        return self.vector(stage, ROW, gl.SliceLayout(1, layout))[:, None]

    @gluon.jit
    def across(self, stage, ROW: gl.constexpr, layout: gl.constexpr):
        """As [1, C], for a tile with a token in each column."""
        return self.vector(stage, ROW, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def staged_table(tensor, ROWS: gl.constexpr):
    COUNT: gl.constexpr = 2 * count_below(ROWS, factors.ROWS) if ROWS else 1
    return Table(tensor, gl.allocate_shared_memory(gl.float32, [COUNT, C], tensor.layout), ROWS)


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    i = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    j = gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return i[:, None], j[None, :]
