"""Matrix products, at the precision that each use needs."""

import triton
import triton.language as tl


@triton.jit
def dot(a, b, total=None):
    """float32 operands keep their precision: they are not cut to TF32."""
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def halves(x, dtype: tl.constexpr):
    """x as the sum of two 16-bit numbers."""
    high = x.to(dtype)
    return high, (x - high.to(tl.float32)).to(dtype)


@triton.jit
def dot_halves(a_high, a_low, b_high, b_low):
    return dot(a_high, b_high, dot(a_low, b_high, dot(a_high, b_low)))


@triton.jit
def masked_sum(mask, x, total, PARTS: tl.constexpr):
    """total + mask @ x, for a mask of ones and zeros and float32 x, of which 8 * PARTS bits count."""
    for _ in tl.static_range(PARTS):
        part = x.to(tl.bfloat16)
        total = tl.dot(mask.to(tl.bfloat16), part, total)
        x -= part.to(tl.float32)
    return total


@triton.jit
def fits(x, dtype: tl.constexpr):
    """Whether x stays finite as an operand. One that does not would spoil earlier tokens through a triangle's zeros."""
    return tl.abs(x) <= (65504.0 if dtype == tl.float16 else 3.38e38)


@triton.jit
def times_inverse(x, high, low):
    """x @ T, where `matrices` left T in two halves. With near-parallel keys, the terms of this product cancel."""
    if high.dtype == tl.float32:
        product = dot(x, high)
    else:
        x_high, x_low = halves(x, high.dtype)
        product = dot_halves(x_high, x_low, high, low)
    return product
