import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def forward(self, predicted, target):
        return F.kl_div(torch.log(predicted), target, reduction="batchmean")


batch_size = 8
classes = 256


def get_inputs():
    return [torch.rand(batch_size, classes).softmax(-1), torch.rand(batch_size, classes).softmax(-1)]


def get_init_inputs():
    return []
