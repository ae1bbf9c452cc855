"""Brings dq or dk back to the caller's vectors: sums the value heads that share one, in order, and undoes the L2 norm.

    d(x) = (d - y (y . d)) / |x|,  for y = x / |x|

A program takes ROWS whole vectors.
"""

import triton
import triton.language as tl

from gatedscan.portable.kernels.factors import EPSILON


@triton.jit(do_not_specialize=["vectors", "H", "group"])
def to_key_heads(
    x, parts, gradient, x_stride, vectors, H, group,
    K: tl.constexpr, BK: tl.constexpr, ROWS: tl.constexpr, L2NORM: tl.constexpr,
):  # fmt: skip
    i = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    j = tl.arange(0, BK)[None, :]
    mask = (i < vectors) & (j < K)
    total = tl.zeros([ROWS, BK], tl.float32)
    for member in range(group):
        total += tl.load(parts + (i * group + member) * K + j, mask=mask, other=0.0).to(tl.float32)
    if L2NORM:
        y = tl.load(x + i // H * x_stride + i % H * K + j, mask=mask, other=0.0).to(tl.float32)
        inverse_norm = tl.rsqrt(tl.sum(y * y, 1) + EPSILON)[:, None]
        y *= inverse_norm
        # Tokens in no sequence have no gradient, whatever they hold.
        idle = tl.sum((total != 0).to(tl.int32), 1)[:, None] == 0
        total = tl.where(idle, 0.0, (total - y * tl.sum(y * total, 1)[:, None]) * inverse_norm)
    tl.store(gradient + i * K + j, total.to(gradient.dtype.element_ty), mask=mask)
