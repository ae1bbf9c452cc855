import torch
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from torch import Tensor, nn


class ModelNew(nn.Module):
    def __init__(self, columns: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(columns))

    def forward(self, x: Tensor) -> Tensor:
        in_place = False  # By default its backward overwrites the upstream gradient, which MEM-01 forbids.
        return LigerRMSNormFunction.apply(x, self.weight, self.eps, 0.0, "llama", in_place)
