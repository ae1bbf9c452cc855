"""One program for each row, which it reads three times: for the mean, the variance and the result."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201
import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def block(pointer, at, columns):
    return tl.load(pointer + at, mask=at < columns, other=0.0).to(tl.float32)


@triton.jit
def layer_norm(x_ptr, weight_ptr, bias_ptr, y_ptr, columns, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * columns
    lanes = tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        sums += block(x_ptr + row, start + lanes, columns)
    mean = tl.sum(sums, 0) / columns
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        centred = tl.where(start + lanes < columns, block(x_ptr + row, start + lanes, columns) - mean, 0.0)
        squares += centred * centred
    deviation = tl.sqrt(tl.sum(squares, 0) / columns + eps)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        normal = (block(x_ptr + row, at, columns) - mean) / deviation
        y = normal * block(weight_ptr, at, columns) + block(bias_ptr, at, columns)
        tl.store(y_ptr + row + at, y, mask=at < columns)


class ModelNew(nn.Module):
    def __init__(self, columns, eps=1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(columns))
        self.bias = nn.Parameter(torch.zeros(columns))

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        layer_norm[(len(x),)](x, self.weight, self.bias, y, x.shape[1], self.eps, BLOCK=512)
        return y
