import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def split_kernel(x_ptr, w_ptr, p_ptr, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1)
    rows = pid // tl.cdiv(n, BN) * BM + tl.arange(0, BM)[:, None]
    cols = pid % tl.cdiv(n, BN) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros([BM, BN], tl.float32)
    for start in range(split * BK, k, tl.num_programs(1) * BK):
        at = start + tl.arange(0, BK).to(tl.int64)
        x = tl.load(x_ptr + rows * k + at[None, :], mask=(rows < m) & (at[None, :] < k), other=0.0)
        w = tl.load(w_ptr + at[:, None] * n + cols, mask=(cols < n) & (at[:, None] < k), other=0.0)
        acc = tl.dot(x.to(tl.float32), w.to(tl.float32), acc, input_precision="ieee")
    tl.store(p_ptr + (split.to(tl.int64) * m + rows) * n + cols, acc, mask=(rows < m) & (cols < n))


class ModelNew(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        linear = nn.Linear(in_features, out_features, bias=False, dtype=torch.bfloat16)
        self.register_buffer("weight_t", linear.weight.detach().t().float().contiguous())

    def forward(self, x):
        k, n = self.weight_t.shape
        assert x.shape[-1] == k and x.dtype in DTYPES
        m = x.shape[:-1].numel()
        partial = x.new_empty(4, *x.shape[:-1], n, dtype=torch.float32)
        grid = (triton.cdiv(m, 16) * triton.cdiv(n, 32), 4)
        split_kernel[grid](x.contiguous(), self.weight_t, partial, m, n, k, BM=16, BN=32, BK=128)
        return partial.sum(0).to(x.dtype)
