import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def quantize_kernel(x_ptr, y_ptr, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=0.0).to(tl.float32)
    q = x / scale
    q = tl.where(q < -128.0, -128.0, tl.where(q > 127.0, 127.0, q))
    q = (q + 12582912.0) - 12582912.0
    tl.store(y_ptr + at, q * scale, mask=at < n)


class ModelNew(nn.Module):
    def forward(self, x, scale):
        assert x.dtype in DTYPES
        x = x.contiguous()
        y = torch.empty_like(x)
        quantize_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), float(scale), BLOCK=1024)
        return y
