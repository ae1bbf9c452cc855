import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def rope_kernel(x_ptr, pos_ptr, total, half, row_stride, col_stride, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < total
    row, col = at // half, at % half
    freq = tl.exp2(-col.to(tl.float32) / half * 13.287712379549449)
    angle = tl.load(pos_ptr + row, mask=mask, other=0).to(tl.float32) * freq
    first = x_ptr + row * row_stride + col * col_stride
    second = x_ptr + row * row_stride + (col + half) * col_stride
    a = tl.load(first, mask=mask).to(tl.float32)
    b = tl.load(second, mask=mask).to(tl.float32)
    tl.store(first, a * tl.cos(angle) - b * tl.sin(angle), mask=mask)
    tl.store(second, b * tl.cos(angle) + a * tl.sin(angle), mask=mask)


class ModelNew(nn.Module):
    def forward(self, x, positions):
        tokens, width = x.shape
        assert x.dtype in DTYPES and width % 2 == 0 and positions.shape == (tokens,)
        total = x.numel() // 2
        rope_kernel[(triton.cdiv(total, 1024),)](
            x, positions.to(x.dtype).contiguous(), total, width // 2, *x.stride(), BLOCK=1024
        )
        return x
