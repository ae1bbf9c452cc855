import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, vocab, width):
        super().__init__()
        self.table = nn.Embedding(vocab, width)

    def forward(self, ids, lengths):
        keep = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
        total = torch.where(keep[..., None], self.table(ids), 0.0).sum(1)
        return total / keep.sum(1, keepdim=True).clamp(min=1)


batch_size = 4
seq_len = 16
vocab = 100
width = 32


def get_inputs():
    return [torch.randint(0, vocab, (batch_size, seq_len)), torch.randint(1, seq_len + 1, (batch_size,))]


def get_init_inputs():
    return [vocab, width]
