import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def pool_kernel(x_ptr, y_ptr, total, h, w, h_out, w_out, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    plane = at // w_out // h_out
    best = tl.full([BLOCK], -float("inf"), tl.float32)
    for i in tl.static_range(3):
        for j in tl.static_range(3):
            row = at // w_out % h_out * 2 - 1 + i
            col = at % w_out * 2 - 1 + j
            mask = (at < total) & (row >= 0) & (row < h) & (col >= 0) & (col < w)
            x = tl.load(x_ptr + (plane * h + row) * w + col, mask=mask, other=-float("inf")).to(tl.float32)
            best = tl.maximum(best, x, propagate_nan=tl.PropagateNan.ALL)
    tl.store(y_ptr + at, best, mask=at < total)


class ModelNew(nn.Module):
    def forward(self, x):
        assert x.dtype in DTYPES
        x = x.contiguous()
        h, w = x.shape[-2:]
        y = x.new_empty(*x.shape[:-2], (h + 1) // 2, (w + 1) // 2)
        pool_kernel[(triton.cdiv(y.numel(), 1024),)](x, y, y.numel(), h, w, *y.shape[-2:], BLOCK=1024)
        return y
