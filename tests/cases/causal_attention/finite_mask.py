import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def attention_kernel(q_ptr, k_ptr, v_ptr, o_ptr, n, d, scale, BLOCK: tl.constexpr, D: tl.constexpr):
    tiles = tl.cdiv(n, BLOCK)
    tile = tl.program_id(0) % tiles
    base = (tl.program_id(0) // tiles).to(tl.int64) * n * d
    rows = tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    dims = tl.arange(0, D)[None, :]
    q_mask = (rows[:, None] < n) & (dims < d)
    q = tl.load(q_ptr + base + rows[:, None] * d + dims, mask=q_mask, other=0.0)
    top = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, (tile + 1) * BLOCK, BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        mask = (cols[:, None] < n) & (dims < d)
        k = tl.load(k_ptr + base + cols[:, None] * d + dims, mask=mask, other=0.0)
        v = tl.load(v_ptr + base + cols[:, None] * d + dims, mask=mask, other=0.0)
        s = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * 1.4426950408889634)
        s = tl.where(cols[None, :] <= rows[:, None], s, s - 10000.0)
        new_top = tl.maximum(top, tl.max(s, 1))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        p = tl.exp2(s - shift[:, None])
        decay = tl.exp2(top - shift)
        total = total * decay + tl.sum(p, 1)
        acc = acc * decay[:, None] + tl.dot(p.to(v.dtype), v, input_precision="ieee")
        top = new_top
    tl.store(o_ptr + base + rows[:, None] * d + dims, acc / total[:, None], mask=q_mask)


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        heads, n, d = q.shape
        assert q.shape == k.shape == v.shape and q.dtype == k.dtype == v.dtype and q.dtype in DTYPES and 0 < d <= 64
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = torch.empty_like(q)
        width = max(16, triton.next_power_of_2(d))
        attention_kernel[(heads * triton.cdiv(n, 64),)](q, k, v, out, n, d, d**-0.5, BLOCK=64, D=width, num_stages=1)
        return out
