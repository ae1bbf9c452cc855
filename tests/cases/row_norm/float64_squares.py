import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def kahan_add(total, lost, term):
    term = term - lost
    new = total + term
    return new, tl.where(tl.abs(new) < float("inf"), (new - total) - term, 0.0)


@triton.jit
def stats_kernel(x_ptr, norm_ptr, mean_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    lost = tl.zeros([BLOCK], tl.float32)
    squares = tl.zeros([BLOCK], tl.float64)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + at, mask=at < n, other=0.0).to(tl.float32)
        total, lost = kahan_add(total, lost, x)
        squares += x.to(tl.float64) * x.to(tl.float64)
    tl.store(norm_ptr + row, tl.sqrt(tl.sum(squares, 0)).to(tl.float32))
    tl.store(mean_ptr + row, tl.sum(total, 0) / n)


class ModelNew(nn.Module):
    def forward(self, x):
        rows, n = x.shape
        assert x.dtype in DTYPES and n < 2**30
        norm, mean = x.new_empty(rows), x.new_empty(rows)
        stats_kernel[(rows,)](x.contiguous(), norm, mean, n, BLOCK=512)
        return norm, mean
