"""The oracle: the recurrence itself, token by token in float64. It shares no arithmetic with the back ends."""

import itertools

import torch
from torch import Tensor

from gatedscan.call import L2_EPSILON, Inputs, Settings


def recurrence(x: Inputs, settings: Settings) -> tuple[Tensor, Tensor]:
    """The outputs and the final states. Autograd gives the gradients."""
    q, k, v = x.q.double(), x.k.double(), x.v.double()
    if settings.l2norm:
        q, k = (y / (y.square().sum(-1, keepdim=True) + L2_EPSILON).sqrt() for y in (q, k))
    q, k = (y.repeat_interleave(v.shape[2] // y.shape[2], 2) for y in (q, k))
    g, b, w = (None if y is None else y.double() if y.dim() == 4 else y.double()[..., None] for y in (x.g, x.b, x.w))
    zero = v.new_zeros(*v.shape[:3], 1)
    w = w if w is not None else b if b is not None else zero + 1
    tokens = (q * settings.scale, k, v, zero if g is None else g, zero if b is None else b, w)

    bounds = [0, v.shape[1]] if settings.cu_seqlens is None else settings.cu_seqlens.tolist()
    states = v.new_zeros(len(v) * (len(bounds) - 1), v.shape[2], k.shape[3], v.shape[3])
    if x.state is not None:
        states = x.state.double().mT if settings.v_first else x.state.double()

    outputs, finals = [torch.zeros_like(v[:, : bounds[0]])], []
    for state, (start, end) in zip(states.split(len(v)), itertools.pairwise(bounds)):
        for q_t, k_t, v_t, g_t, b_t, w_t in zip(*(y[:, start:end].unbind(1) for y in tokens)):
            state = g_t.exp()[..., None] * state
            u = w_t * v_t
            if b is not None:
                u = u - (state * (b_t * k_t)[..., None]).sum(-2)
            state = state + k_t[..., None] * u[..., None, :]
            outputs.append((state * q_t[..., None]).sum(-2)[:, None])
        finals.append(state.mT if settings.v_first else state)
    return torch.cat([*outputs, torch.zeros_like(v[:, bounds[-1] :])], 1), torch.cat(finals)
