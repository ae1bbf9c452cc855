import torch
from torch import Tensor, nn

rows = 32
columns = 512


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        e = (x - x.amax(-1, keepdim=True)).exp()
        return e / e.sum(-1, keepdim=True)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list[int]:
    return []
