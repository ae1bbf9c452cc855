import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def logsumexp_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    top = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        top = tl.maximum(top, tl.load(x_ptr + row * n + at, mask=at < n, other=-float("inf")).to(tl.float32))
    shift = tl.max(top, 0)
    shift = tl.where(tl.abs(shift) == float("inf"), 0.0, shift)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + at, mask=at < n, other=-float("inf")).to(tl.float32)
        total += tl.exp2((x - shift) * 1.4426950408889634)
    tl.store(y_ptr + row, shift + tl.log2(tl.sum(total, 0)) * 0.6931471805599453)


class ModelNew(nn.Module):
    def forward(self, x):
        rows, n = x.shape
        assert x.dtype in DTYPES and n < 2**30
        y = x.new_empty(rows)
        logsumexp_kernel[(rows,)](x.contiguous(), y, n, BLOCK=1024)
        return y
