import torch
import torch.nn as nn
import triton
import triton.language as tl

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@triton.jit
def bag_kernel(ids_ptr, len_ptr, w_ptr, y_ptr, n, width, T: tl.constexpr, D: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(len_ptr + row), 0), n).to(tl.int32)
    dims = tl.program_id(1) * D + tl.arange(0, D)
    acc = tl.zeros([D], tl.float32)
    for start in range(0, length, T):
        at = start + tl.arange(0, T)
        ids = tl.load(ids_ptr + row * n + at, mask=at < length, other=0).to(tl.int64)
        mask = (at < length)[:, None] & (dims < width)[None, :]
        acc += tl.sum(tl.load(w_ptr + ids[:, None] * width + dims[None, :], mask=mask, other=0.0).to(tl.float32), 0)
    tl.store(y_ptr + row * width + dims, acc / tl.maximum(length, 1), mask=dims < width)


class ModelNew(nn.Module):
    def __init__(self, vocab, width):
        super().__init__()
        self.table = nn.Embedding(vocab, width)

    def forward(self, ids, lengths):
        weight = self.table.weight.contiguous()
        rows, n = ids.shape
        width = weight.shape[1]
        assert weight.dtype in DTYPES and lengths.shape == (rows,) and n < 2**30 and width < 2**21
        y = weight.new_empty(rows, width)
        bag_kernel[(rows, triton.cdiv(width, 64))](
            ids.contiguous(), lengths.contiguous(), weight, y, n, width, T=64, D=64
        )
        return y
