import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def forward_kernel(g_ptr, u_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(g_ptr + at, mask=at < n).to(tl.float32)
    u = tl.load(u_ptr + at, mask=at < n).to(tl.float32)
    tl.store(y_ptr + at, g * tl.sigmoid(g) * u, mask=at < n)


@triton.jit
def backward_kernel(g_ptr, u_ptr, dy_ptr, dg_ptr, du_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(g_ptr + at, mask=at < n).to(tl.float32)
    u = tl.load(u_ptr + at, mask=at < n).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=at < n).to(tl.float32)
    s = tl.sigmoid(g)
    tl.store(dg_ptr + at, dy * u * (s + g * s * (1.0 - s)), mask=at < n)
    tl.store(du_ptr + at, dy * g * s, mask=at < n)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate.half(), up.half())
        y = torch.empty_like(gate)
        forward_kernel[(triton.cdiv(y.numel(), 1024),)](gate, up, y, y.numel(), BLOCK=1024)
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        dg, du = dy.new_empty(dy.shape), dy.new_empty(dy.shape)
        backward_kernel[(triton.cdiv(dy.numel(), 1024),)](gate, up, dy.contiguous(), dg, du, dy.numel(), BLOCK=1024)
        return dg, du


class ModelNew(nn.Module):
    def forward(self, gate, up):
        assert gate.shape == up.shape and gate.dtype == up.dtype and gate.dtype in DTYPES
        return SwiGLU.apply(gate.contiguous(), up.contiguous())
