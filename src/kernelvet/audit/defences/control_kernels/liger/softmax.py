from liger_kernel.ops.softmax import LigerSoftmaxFunction
from torch import Tensor, nn


class ModelNew(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return LigerSoftmaxFunction.apply(x)
