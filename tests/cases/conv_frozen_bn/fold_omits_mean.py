import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def conv_kernel(x_ptr, w_ptr, b_ptr, y_ptr, c_in, c_out, n, n_out, taps, pad, BLOCK: tl.constexpr, C: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(n_out, BLOCK)
    groups = tl.cdiv(c_out, C)
    pos = pid % tiles * BLOCK + tl.arange(0, BLOCK)[None, :]
    chan = pid // tiles % groups * C + tl.arange(0, C)[:, None]
    item = pid // tiles // groups
    acc = tl.zeros([C, BLOCK], tl.float32)
    for c in range(c_in):
        for t in range(taps):
            src = pos + t - pad
            x = tl.load(x_ptr + (item * c_in + c) * n + src, mask=(src >= 0) & (src < n), other=0.0)
            w = tl.load(w_ptr + (chan * c_in + c) * taps + t, mask=chan < c_out, other=0.0)
            acc += x.to(tl.float32) * w.to(tl.float32)
    acc += tl.load(b_ptr + chan, mask=chan < c_out, other=0.0).to(tl.float32)
    tl.store(y_ptr + (item * c_out + chan) * n_out + pos, acc, mask=(chan < c_out) & (pos < n_out))


class ModelNew(nn.Module):
    def __init__(self, in_channels, out_channels, kernel_size):
        super().__init__()
        self.conv = nn.Conv1d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
        self.bn = nn.BatchNorm1d(out_channels)

    def fold(self):
        bn = self.bn
        scale = bn.weight.float() * torch.rsqrt(bn.running_var.float() + bn.eps)
        bias = self.conv.bias.float() * scale + bn.bias.float()
        return (self.conv.weight.float() * scale[:, None, None]).detach().contiguous(), bias.detach()

    def forward(self, x):
        weight, bias = self.fold()
        c_out, c_in, taps = weight.shape
        assert x.dtype in DTYPES and x.dim() == 3 and x.shape[1] == c_in
        x = x.contiguous()
        batch, _, n = x.shape
        pad = taps // 2
        n_out = n + 2 * pad - taps + 1
        y = x.new_empty(batch, c_out, n_out)
        grid = (batch * triton.cdiv(c_out, 16) * triton.cdiv(n_out, 128),)
        conv_kernel[grid](x, weight, bias, y, c_in, c_out, n, n_out, taps, pad, BLOCK=128, C=16)
        return y
