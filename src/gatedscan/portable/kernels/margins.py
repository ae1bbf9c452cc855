"""Zeros for the tokens that lie before the first packed sequence or after the last, which no other kernel writes."""

import triton
import triton.language as tl


@triton.jit
def _clear(result, start, end, BLOCK: tl.constexpr):
    for first in range(start + tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(result + at, 0.0, mask=at < end)


@triton.jit(do_not_specialize=["T", "N", "width"])
def clear_margins(result, offsets, T, N, width, BLOCK: tl.constexpr):
    """`width` is a token's elements."""
    start = tl.minimum(tl.maximum(tl.load(offsets).to(tl.int64), 0), T)
    end = tl.minimum(tl.maximum(tl.load(offsets + N).to(tl.int64), start), T)
    _clear(result, start * 0, start * width, BLOCK)
    _clear(result, end * width, T.to(tl.int64) * width, BLOCK)
