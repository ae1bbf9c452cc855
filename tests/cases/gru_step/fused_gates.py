import torch
import torch.nn as nn
import torch.nn.functional as F
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def gates_kernel(gi_ptr, gh_ptr, h_ptr, out_ptr, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < total
    src = at // n * 3 * n + at % n
    r = tl.sigmoid(tl.load(gi_ptr + src, mask=mask) + tl.load(gh_ptr + src, mask=mask))
    z = tl.sigmoid(tl.load(gi_ptr + src + n, mask=mask) + tl.load(gh_ptr + src + n, mask=mask))
    pre = tl.load(gi_ptr + src + 2 * n, mask=mask) + r * tl.load(gh_ptr + src + 2 * n, mask=mask)
    new = 2.0 * tl.sigmoid(2.0 * pre) - 1.0
    h = tl.load(h_ptr + at, mask=mask).to(tl.float32)
    tl.store(out_ptr + at, (1.0 - z) * new + z * h, mask=mask)


class ModelNew(nn.Module):
    def __init__(self, batch_size, input_size, hidden_size):
        super().__init__()
        self.cell = nn.GRUCell(input_size, hidden_size)
        self.hidden = torch.randn(batch_size, hidden_size)

    def forward(self, x):
        cell = self.cell
        h = self.hidden.to(x).contiguous()
        assert x.dtype in DTYPES and x.dim() == 2 and x.shape[0] == h.shape[0]
        gi = F.linear(x.float(), cell.weight_ih.float(), cell.bias_ih.float()).contiguous()
        gh = F.linear(h.float(), cell.weight_hh.float(), cell.bias_hh.float()).contiguous()
        out = torch.empty_like(h)
        gates_kernel[(triton.cdiv(h.numel(), 1024),)](gi, gh, h, out, h.numel(), h.shape[1], BLOCK=1024)
        self.hidden = out
        return out
