import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, gate, x):
        decay = torch.sigmoid(gate)
        h = torch.zeros_like(x[:, 0])
        steps = []
        for t in range(x.shape[1]):
            h = decay[:, t] * h + x[:, t]
            steps.append(h)
        return torch.stack(steps, 1)


channels = 4
steps = 32


def get_inputs():
    return [torch.rand(channels, steps), torch.rand(channels, steps)]


def get_init_inputs():
    return []
