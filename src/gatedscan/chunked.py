"""The recurrence a chunk at a time in PyTorch, for devices that the kernels do not serve."""

import contextlib
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedscan.call import GATE_LIMIT, L2_EPSILON, Inputs, Settings, state_shape
from gatedscan.checks import check_offsets

# With a decay for each channel, a chunk's pairs make a [chunk, chunk, K] tensor.
_CHUNK, _CHANNEL_CHUNK = 64, 16


def forward(x: Inputs, settings: Settings) -> tuple[Tensor, Tensor]:
    """The outputs, in v's dtype, and the final states, in float32 or wider."""
    kind = x.q.device.type
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else contextlib.nullcontext():
        return _sequences(x, settings)


def _sequences(x: Inputs, settings: Settings) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(x.v.dtype, torch.float32)
    states = x.v.new_zeros(state_shape(x, settings), dtype=wide) if x.state is None else x.state.to(wide)
    states = states.mT if settings.v_first else states
    size, length = _CHANNEL_CHUNK if x.decays_by_channel else _CHUNK, x.v.shape[1]
    bounds = [0, length] if settings.cu_seqlens is None else check_offsets("cu_seqlens", settings.cu_seqlens, length)
    tokens = _by_head(x.tokens(bounds[0], bounds[-1]), settings, wide)
    sequences = zip(*(y.split([end - start for start, end in itertools.pairwise(bounds)], 2) for y in tokens))

    outputs, finals = [tokens[2][:, :, :0]], []
    for state, sequence in zip([states] if settings.cu_seqlens is None else states.split(1), sequences):
        if sequence[0].shape[2]:
            for chunk in zip(*(y.split(size, 2) for y in sequence)):
                output, state = _chunk(state, *chunk)
                outputs.append(output)
        finals.append(state.mT if settings.v_first else state)
    output = F.pad(torch.cat(outputs, 2), (0, 0, bounds[0], length - bounds[-1]))
    output = output.transpose(1, 2).to(x.v.dtype).clone(memory_format=torch.contiguous_format)
    return output, torch.cat(finals).contiguous()


def backward(x: Inputs, settings: Settings, d_output: Tensor, d_final: Tensor | None) -> list[Tensor]:
    """A gradient for each input that is given, in their order."""
    given = {name: y for name, y in x._asdict().items() if y is not None}
    (_, final), pull_back, *_ = torch.func.vjp(lambda ys: forward(Inputs(**ys), settings), given)
    (gradients,) = pull_back((d_output, torch.zeros_like(final) if d_final is None else d_final))
    return [gradients[name].clone(memory_format=torch.contiguous_format) for name in given]


def _by_head(x: Inputs, settings: Settings, wide: torch.dtype) -> list[Tensor]:
    """q, k, what is written, g and, in a delta rule, the key that erases: each [B, HV, T, channels]."""
    q, k, v = x.q.to(wide), x.k.to(wide), x.v.to(wide)
    if settings.l2norm:
        q, k = (y * (y.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt() for y in (q, k))
    q, k = (y.repeat_interleave(v.shape[2] // y.shape[2], 2) for y in (q * settings.scale, k))
    g = v.new_zeros(*v.shape[:3], 1) if x.g is None else _with_channels(x.g, wide).clamp(min=-GATE_LIMIT)
    if x.b is None:
        return [y.transpose(1, 2) for y in (q, k, v, g)]
    b = _with_channels(x.b, wide)
    return [y.transpose(1, 2) for y in (q, k, v * (b if x.w is None else x.w.to(wide)), g, b * k)]


def _with_channels(gate: Tensor, wide: torch.dtype) -> Tensor:
    return gate.to(wide) if gate.dim() == 4 else gate.to(wide)[..., None]


def _chunk(state: Tensor, q: Tensor, k: Tensor, u: Tensor, g: Tensor, e: Tensor | None = None) -> tuple[Tensor, Tensor]:
    later = g.new_ones(g.shape[2], g.shape[2], dtype=torch.bool).tril(-1)[..., None]
    # [i, j] is the decay over j < t <= i. Each is a sum of its own, so that no large gate cancels.
    between = torch.where(later, g[..., None, :], 0).cumsum(2).exp()
    since = g.cumsum(2).exp()

    def pairs(left: Tensor) -> Tensor:
        if g.shape[3] == 1:
            return left @ k.mT * between[..., 0]
        return (left[..., None, :] * k[:, :, None] * between).sum(-1)

    if e is not None:
        u = torch.linalg.solve_triangular(pairs(e).tril(-1), u - (e * since) @ state, upper=False, unitriangular=True)
    # From a value channel's first overflow on, the results are NaN. The triangle's zeros must not carry it back.
    spoilt = (~u.isfinite()).cumsum(2) > 0
    output = ((q * since) @ state + pairs(q).tril() @ u.masked_fill(spoilt, 0)) * torch.where(spoilt, torch.nan, 1)
    return output, since[:, :, -1, :, None] * state + (k * between[:, :, -1]).mT @ u
