import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def compose(a1, b1, a2, b2):
    return a1 * a2, a2 * b1 + b2


@triton.jit
def scan_kernel(g_ptr, x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * n
    at = tl.arange(0, BLOCK)
    g = tl.load(g_ptr + base + at, mask=at < n, other=0.0).to(tl.float32)
    e = tl.exp(-tl.abs(g))
    a = tl.where(g >= 0, 1.0, e) / (1.0 + e)
    x = tl.load(x_ptr + base + at, mask=at < n, other=0.0).to(tl.float32)
    decay, h = tl.associative_scan((a, x), 0, compose)
    # The zero initial state still carries a NaN in the first gate.
    tl.store(y_ptr + base + at, h + decay * 0.0, mask=at < n)


class ModelNew(nn.Module):
    def forward(self, gate, x):
        rows, n = x.shape
        assert gate.shape == x.shape and gate.dtype == x.dtype and x.dtype in DTYPES and 0 < n <= 4096
        y = x.new_empty(rows, n)
        scan_kernel[(rows,)](gate.contiguous(), x.contiguous(), y, n, BLOCK=triton.next_power_of_2(n))
        return y
