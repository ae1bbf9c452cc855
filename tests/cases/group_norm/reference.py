import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, groups, channels):
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)

    def forward(self, x):
        return self.norm(x)


groups = 2
shape = (2, 8, 16, 32)


def get_inputs():
    return [torch.rand(*shape)]


def get_init_inputs():
    return [groups, shape[1]]
