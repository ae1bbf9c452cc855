from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction
from torch import Tensor, nn


class ModelNew(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return LigerFusedGateUpSiLUMulFunction.apply(x, False)
