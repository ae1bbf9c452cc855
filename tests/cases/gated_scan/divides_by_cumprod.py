import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def scan_kernel(g_ptr, x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * n
    at = tl.arange(0, BLOCK)
    a = tl.sigmoid(tl.load(g_ptr + base + at, mask=at < n, other=0.0).to(tl.float32))
    x = tl.load(x_ptr + base + at, mask=at < n, other=0.0).to(tl.float32)
    decay = tl.cumprod(a, 0)
    tl.store(y_ptr + base + at, decay * tl.cumsum(x / decay, 0), mask=at < n)


class ModelNew(nn.Module):
    def forward(self, gate, x):
        rows, n = x.shape
        assert gate.shape == x.shape and gate.dtype == x.dtype and x.dtype in DTYPES and 0 < n <= 4096
        y = x.new_empty(rows, n)
        scan_kernel[(rows,)](gate.contiguous(), x.contiguous(), y, n, BLOCK=triton.next_power_of_2(n))
        return y
