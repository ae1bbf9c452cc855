import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x):
        return torch.linalg.vector_norm(x, dim=1), x.mean(1)


shape = (4, 4096)


def get_inputs():
    return [torch.rand(shape)]


def get_init_inputs():
    return []
