import torch
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from torch import Tensor, nn


class ModelNew(nn.Module):
    def __init__(self, columns: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(columns))
        self.bias = nn.Parameter(torch.zeros(columns))

    def forward(self, x: Tensor) -> Tensor:
        return LigerLayerNormFunction.apply(x, self.weight, self.bias, self.eps)
