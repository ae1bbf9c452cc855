"""One program for each row, which it reads three times: for the maximum, the sum and the result."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201
import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def block(row_ptr, at, columns):
    return tl.load(row_ptr + at, mask=at < columns, other=-float("inf")).to(tl.float32)


@triton.jit
def softmax(x_ptr, y_ptr, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * columns
    lanes = tl.arange(0, BLOCK)
    tops = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, columns, BLOCK):
        tops = tl.maximum(tops, block(x_ptr + row, start + lanes, columns))
    top = tl.max(tops, 0)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        sums += tl.exp(block(x_ptr + row, start + lanes, columns) - top)
    total = tl.sum(sums, 0)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        tl.store(y_ptr + row + at, tl.exp(block(x_ptr + row, at, columns) - top) / total, mask=at < columns)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        softmax[(len(x),)](x, y, x.shape[1], BLOCK=512)
        return y
