import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x, positions):
        half = x.shape[-1] // 2
        freq = 10000.0 ** (-torch.arange(half, device=x.device, dtype=torch.float32) / half)
        angle = positions[:, None].float() * freq
        a, b = x[:, :half].float(), x[:, half:].float()
        return x.copy_(torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1))


tokens = 16
head_dim = 64


def get_inputs():
    return [torch.randn(tokens, head_dim).half(), torch.randint(0, 2048, (tokens,))]


def get_init_inputs():
    return []
