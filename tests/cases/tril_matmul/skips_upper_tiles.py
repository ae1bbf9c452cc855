import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def tril_kernel(a_ptr, b_ptr, c_ptr, n, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros([BLOCK, BLOCK], tl.float32)
    for tile in range(tl.program_id(1), tl.program_id(0) + 1):
        k = tile * BLOCK + tl.arange(0, BLOCK).to(tl.int64)
        a = tl.load(a_ptr + rows * n + k[None, :], mask=(rows < n) & (k[None, :] <= rows), other=0.0)
        b = tl.load(b_ptr + k[:, None] * n + cols, mask=(k[:, None] < n) & (cols <= k[:, None]), other=0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    tl.store(c_ptr + rows * n + cols, tl.where(cols <= rows, acc, 0.0), mask=(rows < n) & (cols < n))


class ModelNew(nn.Module):
    def forward(self, a, b):
        n = a.shape[0]
        assert a.shape == b.shape == (n, n) and a.dtype == b.dtype and a.dtype in DTYPES
        c = a.new_empty(n, n)
        tiles = triton.cdiv(n, 64)
        tril_kernel[(tiles, tiles)](a.contiguous(), b.contiguous(), c, n, BLOCK=64)
        return c
