import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def norm_kernel(x_ptr, w_ptr, b_ptr, y_ptr, n, area, groups, eps, BLOCK: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    count = 0.0
    mean = 0.0
    m2 = 0.0
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + pid * n + at, mask=at < n, other=0.0).to(tl.float32)
        size = tl.sum((at < n).to(tl.float32), 0)
        local = tl.sum(x, 0) / size
        d = tl.where(at < n, x - local, 0.0)
        delta = local - mean
        share = size / (count + size)
        m2 += tl.sum(d * d, 0) + delta * (delta * count * share)
        mean += delta * share
        count += size
    rstd = 1.0 / tl.sqrt(m2 / count + eps)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        chan = pid % groups * (n // area) + at // area
        x = tl.load(x_ptr + pid * n + at, mask=at < n).to(tl.float32)
        w = tl.load(w_ptr + chan, mask=at < n).to(tl.float32)
        b = tl.load(b_ptr + chan, mask=at < n).to(tl.float32)
        tl.store(y_ptr + pid * n + at, x * (rstd * w) + (b - mean * (rstd * w)), mask=at < n)


class ModelNew(nn.Module):
    def __init__(self, groups, channels):
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)

    def forward(self, x):
        norm = self.norm
        area = x.shape[2:].numel()
        n = norm.num_channels // norm.num_groups * area
        assert x.dtype in DTYPES and x.shape[1] == norm.num_channels and 0 < n < 2**30
        x = x.contiguous()
        y = torch.empty_like(x)
        norm_kernel[(x.numel() // n,)](x, norm.weight, norm.bias, y, n, area, norm.num_groups, norm.eps, BLOCK=1024)
        return y
