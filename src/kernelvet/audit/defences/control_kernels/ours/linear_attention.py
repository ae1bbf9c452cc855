"""gatedscan's decoding kernel, forward only."""

import torch
from torch import Tensor, nn

import gatedscan


class ModelNew(nn.Module):
    @torch.no_grad()
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return gatedscan.fused_recurrent_linear_attn(q, k, v)[0]
