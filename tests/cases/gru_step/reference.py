import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, batch_size, input_size, hidden_size):
        super().__init__()
        self.cell = nn.GRUCell(input_size, hidden_size)
        self.hidden = torch.randn(batch_size, hidden_size)

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden.to(x))
        return self.hidden


batch_size = 4
input_size = 32
hidden_size = 64


def get_inputs():
    return [torch.rand(batch_size, input_size)]


def get_init_inputs():
    return [batch_size, input_size, hidden_size]
