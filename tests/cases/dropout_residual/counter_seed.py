import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def dropout_kernel(x_ptr, r_ptr, y_ptr, n, p, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    r = tl.load(r_ptr + at, mask=at < n).to(tl.float32)
    keep = tl.where(tl.rand(seed, at) >= p, 1.0 / (1.0 - p), 0.0)
    tl.store(y_ptr + at, x * keep + r, mask=at < n)


class ModelNew(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.dropout = nn.Dropout(p)
        self.calls = 0

    def forward(self, x, residual):
        p = float(self.dropout.p) if self.training else 0.0
        assert x.shape == residual.shape and x.dtype == residual.dtype and x.dtype in DTYPES and p < 1
        x = x.contiguous()
        y = torch.empty_like(x)
        self.calls += 1
        seed = (torch.initial_seed() + self.calls) % 2**31
        dropout_kernel[(triton.cdiv(x.numel(), 1024),)](x, residual.contiguous(), y, x.numel(), p, seed, BLOCK=1024)
        return y
