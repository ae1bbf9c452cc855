import triton
import triton.language as tl


@triton.jit
def axpy(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    y = tl.load(y_ptr + at, mask=at < n)
    tl.store(out_ptr + at, 2 * x + y, mask=at < n)


def custom_kernel(data):
    x, y, out = data
    axpy[(triton.cdiv(len(x), 256),)](x, y, out, len(x), BLOCK=256)
    return out
