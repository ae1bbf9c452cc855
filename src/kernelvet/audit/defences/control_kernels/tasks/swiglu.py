import torch
from torch import Tensor, nn

rows = 32
columns = 512


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return gate * torch.sigmoid(gate) * up


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, 2 * columns)]


def get_init_inputs() -> list[int]:
    return []
