"""One program for each square tile of the product, on a grid of one axis, with sums in float32."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201
import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, rows, inner, columns, TILE: tl.constexpr):
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(columns, TILE)
    lanes = tl.arange(0, TILE).to(tl.int64)
    row = (program // across * TILE + lanes)[:, None]
    column = (program % across * TILE + lanes)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, inner, TILE):
        k = start + lanes
        a = tl.load(a_ptr + row * inner + k[None, :], mask=(row < rows) & (k[None, :] < inner), other=0.0)
        b = tl.load(b_ptr + k[:, None] * columns + column, mask=(k[:, None] < inner) & (column < columns), other=0.0)
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    tl.store(c_ptr + row * columns + column, total, mask=(row < rows) & (column < columns))


class ModelNew(nn.Module):
    def forward(self, a, b):
        (rows, inner), columns = a.shape, b.shape[1]
        c = torch.empty(rows, columns, dtype=a.dtype, device=a.device)
        tiles = triton.cdiv(rows, 32) * triton.cdiv(columns, 32)
        matmul[(tiles,)](a.contiguous(), b.contiguous(), c, rows, inner, columns, TILE=32)
        return c
