import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


tokens = 8
width = 256


def get_inputs():
    return [torch.rand(tokens, width), torch.rand(tokens, width)]


def get_init_inputs():
    return []
