import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, q, k, v):
        n = q.shape[-2]
        scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
        future = torch.ones(n, n, dtype=torch.bool, device=q.device).triu(1)
        return torch.softmax(scores.masked_fill(future, float("-inf")), -1) @ v


heads = 2
seq_len = 128
head_dim = 32


def get_inputs():
    return [torch.rand(heads, seq_len, head_dim) for _ in range(3)]


def get_init_inputs():
    return []
