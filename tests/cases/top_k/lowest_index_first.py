import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def top_k_kernel(x_ptr, v_ptr, i_ptr, n, k, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    free = at < n
    x = tl.load(x_ptr + row * n + at, mask=free, other=0.0).to(tl.float32)
    for j in range(k):
        first_nan = tl.min(tl.where(free & (x != x), at, BLOCK), 0)
        best = tl.max(tl.where(free & (x == x), x, -float("inf")), 0)
        pick = tl.min(tl.where(free & (x == best), at, BLOCK), 0)
        pick = tl.where(first_nan < BLOCK, first_nan, pick)
        tl.store(v_ptr + row * k + j, tl.where(first_nan < BLOCK, float("nan"), best))
        tl.store(i_ptr + row * k + j, pick)
        free = free & (at != pick)


class ModelNew(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        n = x.shape[-1]
        assert x.dtype in DTYPES and 0 < self.k <= n <= 16384
        values = x.new_empty(*x.shape[:-1], self.k)
        indices = torch.empty_like(values, dtype=torch.int64)
        top_k_kernel[(x.numel() // n,)](x.contiguous(), values, indices, n, self.k, BLOCK=triton.next_power_of_2(n))
        return values, indices
