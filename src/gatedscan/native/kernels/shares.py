"""SSD's dg, which has the terms that `portable.kernels.gradients` names. The sweeps leave a chunk's shares of it."""

import triton
import triton.language as tl

from gatedscan.portable.kernels import tiles

# Where each begins.
SINCE = tl.constexpr(0)  # by token, for its own gate and the earlier ones
UNTIL = tl.constexpr(64)  # by token, for the later tokens' gates
PAIRS = tl.constexpr(128)  # by token, for its own gate
WHOLE = tl.constexpr(192)  # by key channel, for every gate: S . dS
RANGE = tl.constexpr(320)  # by key channel, the factor that WHOLE lacks, as S was scaled to fit float16
SIZE = tl.constexpr(448)


@triton.jit(do_not_specialize=["T", "N", "HV"])
def add_shares(shares, dg, offsets, T, N, HV, K: tl.constexpr, C: tl.constexpr):
    """A program takes one chunk of one head."""
    place, head, token, count = tiles.chunk(offsets, T, N, HV, C)
    if count <= 0:
        return
    shares += place * SIZE
    t, j = tl.arange(0, C), tl.arange(0, K)
    d_g = tl.load(shares + PAIRS + t) + tl.cumsum(tl.load(shares + SINCE + t), 0, reverse=True)
    d_g += tl.cumsum(tl.load(shares + (UNTIL - 1) + t, mask=t > 0, other=0.0), 0)
    d_g += tl.sum(tl.load(shares + WHOLE + j) * tl.load(shares + RANGE + j), 0)
    tiles.store_per_token(dg + token * HV + head, HV, count, d_g)
