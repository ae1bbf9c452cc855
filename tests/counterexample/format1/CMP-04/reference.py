import torch


class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(features))

    def forward(self, x):
        return x * self.scale


rows, features = 8, 64


def get_inputs():
    return [torch.randn(rows, features)]


def get_init_inputs():
    return [features]
