import torch
from torch import Tensor, nn

batch = 2
length = 16


class Model(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = torch.einsum("bthk,bshk->bhts", q, k).tril() / q.shape[-1] ** 0.5
        return torch.einsum("bhts,bshv->bthv", scores, v)


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, length, 2, 16) for _ in range(3)]


def get_init_inputs() -> list[int]:
    return []
