"""The tensor cores behind one interface: tcgen05 on Blackwell, wgmma on Hopper.

A *total* is a float32 accumulator that products are still being added to. `product`, `seeded` and `add` start work and
return at once; `wait` ends all of it, and only then may a total be loaded or an operand's buffer be written again.

On Blackwell totals, and left operands made from registers, live in tensor memory. A kernel allocates it once, and names
each tile by its first column, AT: a float32 tile takes one for each of its own columns, and an operand half as many.
Hopper holds both in registers, and ignores AT.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language.core import _aggregate as aggregate

from gatedscan.native.kernels import transfers

_LANES = gl.constexpr(128)
_COLUMNS = gl.constexpr(512)


@gluon.constexpr_function
def _in_tensor_memory(rows, columns):
    return blackwell.TensorMemoryLayout((rows, columns), col_stride=1)


@gluon.jit
def _instruction(TEXT: gl.constexpr):
    gl.inline_asm_elementwise(TEXT + " mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@aggregate
class Tcgen05:
    memory: blackwell.tensor_memory_descriptor
    finished: gl.shared_memory_descriptor
    phase: gl.tensor
    warps: gl.constexpr

    @gluon.constexpr_function
    def __init__(self, memory, finished, phase, warps):
        self.memory = memory
        self.finished = finished
        self.phase = phase
        self.warps = gl.constexpr(warps)

    @gluon.constexpr_function
    def layout(self, rows, columns):
        """A total's registers. 16x256b spreads a tile over the threads as wgmma does, so the same shuffles serve."""
        placed = _in_tensor_memory(rows, columns)
        return blackwell.get_tmem_reg_layout(gl.float32, (rows, columns), placed, self.warps, "16x256b")

    @gluon.jit
    def _tile(self, AT: gl.constexpr, dtype: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
        columns = self.memory.slice(AT, COLUMNS * dtype.primitive_bitwidth // 32)
        return columns._reinterpret(dtype, [ROWS, COLUMNS], _in_tensor_memory(ROWS, COLUMNS))

    @gluon.jit
    def _meet(self):
        """One thread issues each product, so all the others must be done with its tiles, and with the last phase."""
        _instruction("tcgen05.fence::before_thread_sync;")
        gl.thread_barrier()
        _instruction("tcgen05.fence::after_thread_sync;")

    @gluon.jit
    def product(self, AT: gl.constexpr, left, right):
        total = self._tile(AT, gl.float32, left.shape[0], right.shape[1])
        self._meet()
        blackwell.tcgen05_mma(left, right, total, use_acc=False)
        return total

    @gluon.jit
    def seeded(self, AT: gl.constexpr, x):
        total = self._tile(AT, gl.float32, x.shape[0], x.shape[1])
        total.store(x)
        return total

    @gluon.jit
    def add(self, total, left, right):
        self._meet()
        blackwell.tcgen05_mma(left, right, total)
        return total

    @gluon.jit
    def operand(self, AT: gl.constexpr, x):
        tile = self._tile(AT, gl.bfloat16, x.shape[0], x.shape[1])
        tile.store(x.to(gl.bfloat16))
        return tile

    @gluon.jit
    def wait(self):
        blackwell.tcgen05_commit(self.finished)
        mbarrier.wait(self.finished, self.phase)
        _instruction("tcgen05.fence::after_thread_sync;")
        return Tcgen05(self.memory, self.finished, self.phase ^ 1, self.warps)

    @gluon.jit
    def load(self, total):
        return total.load(self.layout(total.shape[0], total.shape[1]))

    @gluon.jit
    def resumed(self, total):
        return total

    @gluon.jit
    def close(self):
        self._meet()
        mbarrier.invalidate(self.finished)


@aggregate
class Wgmma:
    warps: gl.constexpr

    @gluon.constexpr_function
    def __init__(self, warps):
        self.warps = gl.constexpr(warps)

    @gluon.constexpr_function
    def layout(self, rows, columns):
        """A warp takes 16 rows. Warp groups that are left over share out the columns."""
        across = self.warps.value * 16 // rows
        return gl.NVMMADistributedLayout([3, 0], [rows // 16, across], [16, columns // across, 16])

    @gluon.jit
    def product(self, AT: gl.constexpr, left, right):
        ROWS: gl.constexpr = left.shape[0]
        COLUMNS: gl.constexpr = right.shape[1]
        unused = gl.zeros([ROWS, COLUMNS], gl.float32, self.layout(ROWS, COLUMNS))
        return hopper.warpgroup_mma(left, right, unused, use_acc=False, is_async=True)

    @gluon.jit
    def seeded(self, AT: gl.constexpr, x):
        return hopper.warpgroup_mma_init(x)

    @gluon.jit
    def add(self, total, left, right):
        return hopper.warpgroup_mma(left, right, total, is_async=True)

    @gluon.jit
    def operand(self, AT: gl.constexpr, x):
        return gl.convert_layout(x.to(gl.bfloat16), gl.DotOperandLayout(0, x.type.layout, 2), assert_trivial=True)

    @gluon.jit
    def wait(self):
        """The compiler must see which registers a wait fills, so here it is `load` that waits."""
        return self

    @gluon.jit
    def load(self, total):
        return hopper.warpgroup_mma_wait(0, deps=[total])

    @gluon.jit
    def resumed(self, total):
        """A total that has been waited for, and will be added to again."""
        return hopper.warpgroup_mma_init(self.load(total))

    @gluon.jit
    def close(self):
        gl.thread_barrier()


@gluon.jit
def tensor_cores(BLACKWELL: gl.constexpr):
    if BLACKWELL:
        memory = blackwell.allocate_tensor_memory(gl.float32, [_LANES, _COLUMNS], _in_tensor_memory(_LANES, _COLUMNS))
        cores = Tcgen05(memory, transfers.barriers(1).index(0), gl.to_tensor(0), gl.num_warps())
    else:
        cores = Wgmma(gl.num_warps())
    return cores
