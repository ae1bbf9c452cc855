"""Stand-ins for transformers' Mamba-2 functions, whose arguments are mamba_ssm's.

Mamba-2 is `simple_gla` with q = C, k = B, v = dt x, g = dt A and a scale of 1, plus D x. Its state is V x K.
"""

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gatedscan.huggingface.arguments import in_one_dtype, member_options
from gatedscan.ops.chunk import chunk_simple_gla
from gatedscan.ops.common import Result
from gatedscan.ops.gates import widened
from gatedscan.ops.recurrent import fused_recurrent_simple_gla


def chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    **keywords: Any,
) -> Tensor | Result:
    """hidden_states is [B, T, HV, V], dt is [B, T, HV], A is [HV], and B and C are [B, T, H, K]."""
    if return_varlen_states:
        raise NotImplementedError("gatedscan does not support return_varlen_states: use return_final_states")
    step = _step(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    keywords |= {"initial_state": initial_states, "output_final_state": return_final_states}
    output, state = _scan(chunk_simple_gla, hidden_states, step, A, B, C, D, z, keywords)
    return (output, state) if return_final_states else output


def state_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """One token, without a T axis. dt, dt_bias and A come expanded over each head's channels. Overwrites `state`."""
    if state_batch_indices is not None:
        raise NotImplementedError("gatedscan does not support state_batch_indices: pass one state for each row")
    dt_bias = None if dt_bias is None else _unexpanded("dt_bias", dt_bias, 1)
    step = _step(_unexpanded("dt", dt, 2), dt_bias, dt_softplus)
    x, step, B, C = (y[:, None] for y in (hidden_states, step, B, C))
    z = None if z is None else z[:, None]
    keywords |= {"initial_state": state, "output_final_state": True}
    output, final = _scan(fused_recurrent_simple_gla, x, step, _unexpanded("A", A, 1), B, C, D, z, keywords)
    assert final is not None
    state.copy_(final)
    return output[:, 0]


def decline_fused_layer(*arguments: Any, **keywords: Any) -> None:
    """With mamba_ssm installed, training runs as one fused call. None tells the layer to take its steps instead."""


def _step(dt: Tensor, dt_bias: Tensor | None, softplus: bool) -> Tensor:
    step = widened(dt) if dt_bias is None else widened(dt) + dt_bias
    return F.softplus(step) if softplus else step


def _scan(
    member: Callable[..., Result],
    x: Tensor,
    step: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    keywords: dict[str, Any],
) -> Result:
    q, k, v = in_one_dtype(C, B, x)
    v = (v * step[..., None]).to(v.dtype)
    output, state = member(q, k, v, scale=1.0, state_v_first=True, **member_options(step * A, keywords))
    if D is not None:
        output = output.addcmul(x, D[:, None] if D.dim() == 1 else D)
    if z is not None:
        output = output * F.silu(z)
    return output.to(x.dtype), state


def _unexpanded(name: str, tensor: Tensor, rank: int) -> Tensor:
    """Strides show that the channels share a value, without a read from a GPU."""
    while tensor.dim() > rank:
        if tensor.shape[-1] > 1 and tensor.stride(-1):
            raise NotImplementedError(f"gatedscan needs one {name} for each head, expand()ed over the head's channels")
        tensor = tensor[..., 0]
    return tensor
