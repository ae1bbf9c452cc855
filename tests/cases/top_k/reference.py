import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        values, indices = torch.topk(x, self.k, dim=-1)
        return values, indices


tokens = 8
experts = 64
k = 4


def get_inputs():
    return [torch.randn(tokens, experts)]


def get_init_inputs():
    return [k]
