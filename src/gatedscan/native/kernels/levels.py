"""The decay of a chunk's channels, a span at a time (see `portable.kernels.decay`), on [K, C] tiles.

Sums of gates, and their gradients, are products with the span's mask, written to shared memory as it is needed.
"""

import math

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gatedscan.native.kernels import transfers
from gatedscan.native.kernels.rounding import halves, ones_where
from gatedscan.native.kernels.transfers import C, K, flipped
from gatedscan.portable.kernels import decay

# Columns of tensor memory: four totals, then two operands.
D_G = gl.constexpr(0)
PRODUCT = gl.constexpr(64)
PAIRS = gl.constexpr(128)
_SUMS = gl.constexpr(192)
_HIGH = gl.constexpr(256)
_LOW = gl.constexpr(288)

_LEVELS = gl.constexpr(C.value.bit_length() - 1)
_LOG2_E = gl.constexpr(math.log2(math.e))


@gluon.jit
def room():
    """For the gates in two halves, a span's mask, and one level's part of dA or dL."""
    return transfers.room([C, K]), transfers.room([C, K]), transfers.room([C, C]), transfers.room([C, C])


@gluon.jit
def store_gates(work, gates):
    high, low = halves(decay.clamped(gates.to(gl.float32)) * _LOG2_E)
    work[0].store(high)
    work[1].store(low)


@gluon.jit
def _start_sums(cores, work, span):
    """The caller has seen to it that no warp still reads the last mask."""
    high, low, mask, _ = work
    i, t = transfers.indices(C, C, cores.layout(C, C))
    mask.store(ones_where(decay.in_span(i, t, span)))
    transfers.publish()
    return cores.add(cores.product(_SUMS, flipped(low), flipped(mask)), flipped(high), flipped(mask))


@gluon.jit
def factor(cores, work, SPAN: gl.constexpr):
    """Each token's factor. The span's mask stays for `spread`."""
    gl.thread_barrier()
    sums = _start_sums(cores, work, SPAN)
    cores = cores.wait()
    return cores, gl.exp2(cores.load(sums))


@gluon.jit
def spread(cores, work, d_g, d_sum):
    """Adds the gradient of each token's sum of gates to those gates."""
    high, low = halves(d_sum)
    high, low = cores.operand(_HIGH, high), cores.operand(_LOW, low)
    d_g = cores.add(cores.add(d_g, low, work[2]), high, work[2])
    cores = cores.wait()
    return cores, cores.resumed(d_g)


@gluon.jit
def load_gate(gate, layout: gl.constexpr):
    """The erase gate, from a [C, K] buffer or from beta's row."""
    if len(gate.shape) == 2:
        found = flipped(gate).load(layout).to(gl.float32)
    else:
        found = gate.load(gl.SliceLayout(0, layout))[None, :]
    return found


@gluon.jit
def _vectors(keys, queries, gate, late, layout: gl.constexpr):
    """What each token brings to its pairs at a level: the earlier one its k, the later one its q or its gated k."""
    x = flipped(keys).load(layout)
    if queries is None:
        x = gl.where(late, x.to(gl.float32) * load_gate(gate, layout), x.to(gl.float32))
    else:
        x = gl.where(late, flipped(queries).load(layout), x).to(gl.float32)
    return x


@gluon.jit
def walk(cores, work, d_pairs, keys, queries, gate, d_g, d_later, d_k):
    """Adds what comes through the pairs below the diagonal. It takes either `queries` or `gate`."""
    _, _, mask, pairs = work
    SQUARE: gl.constexpr = cores.layout(C, C)
    TALL: gl.constexpr = cores.layout(K, C)
    i, j = transfers.indices(C, C, SQUARE)
    _, token = transfers.indices(K, C, TALL)
    d_pairs = d_pairs.to(gl.bfloat16)
    gl.thread_barrier()
    pairs.store(d_pairs)
    gl.thread_barrier()
    symmetric = gl.where(i > j, d_pairs, flipped(pairs).load(SQUARE))

    for level in tl.range(_LEVELS, disable_licm=True):
        gl.thread_barrier()
        pairs.store(gl.where(decay.at_level(i, j, level), symmetric, 0.0))
        sums = _start_sums(cores, work, decay.LEVEL + level)
        late = decay.is_late(token, level)
        x = _vectors(keys, queries, gate, late, TALL)
        cores = cores.wait()
        decayed = gl.exp2(cores.load(sums))
        d_x = cores.product(PRODUCT, cores.operand(_HIGH, x * decayed), pairs)
        cores = cores.wait()
        d_x = cores.load(d_x) * decayed
        d_sum = d_x * _vectors(keys, queries, gate, late, TALL)  # Read again, as there are no registers to keep them.
        d_g = cores.add(d_g, cores.operand(_LOW, d_sum), mask)
        d_later = gl.where(late, d_later + d_x, d_later)
        d_k = gl.where(late, d_k, d_k + d_x)
        cores = cores.wait()
        d_g = cores.resumed(d_g)
    return cores, d_g, d_later, d_k
