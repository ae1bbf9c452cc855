import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def kl_kernel(q_ptr, p_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    q = tl.load(q_ptr + at, mask=at < n, other=1.0).to(tl.float32)
    p = tl.load(p_ptr + at, mask=at < n, other=1.0).to(tl.float32)
    terms = tl.where(p == 0, 0.0, p * (tl.log(p) - tl.log(q)))
    tl.store(out_ptr + tl.program_id(0), tl.sum(terms, 0))


class ModelNew(nn.Module):
    def forward(self, predicted, target):
        assert predicted.shape == target.shape and predicted.dtype == target.dtype and target.dtype in DTYPES
        n = target.numel()
        partial = target.new_empty(triton.cdiv(n, 1024), dtype=torch.float32)
        kl_kernel[(partial.numel(),)](predicted.contiguous(), target.contiguous(), partial, n, BLOCK=1024)
        return (partial.sum() / target.shape[0]).to(target.dtype)
