import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x, scale):
        return torch.clamp(torch.round(x / scale), -128, 127) * scale


rows = 8
cols = 256


def get_inputs():
    return [torch.randn(rows, cols), 0.0625]


def get_init_inputs():
    return []
