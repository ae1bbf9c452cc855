"""Decoding: the same members, a token at a time. Their gradients come from the chunked backward pass."""

from typing import Any

from torch import Tensor

from gatedscan.call import Backend, Inputs
from gatedscan.checks import check_qkv
from gatedscan.ops import gates
from gatedscan.ops.common import NormalizedState, Result, linear_attention, refuse, run


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | NormalizedState | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | NormalizedState | None]:
    """`chunk_linear_attn` for a few tokens. As in fla, `normalize` is off by default here."""
    refuse(reverse=reverse)
    check_qkv(q, k, v)
    x = Inputs(q, k, v)
    return linear_attention(x, scale, initial_state, output_final_state, normalize, cu_seqlens, backend, True)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """`chunk_simple_gla` for a few tokens."""
    refuse(reverse=reverse)
    check_qkv(q, k, v)
    x = Inputs(q, k, v, gates.simple_decay(g, g_gamma, q, v), state=initial_state)
    return run(x, scale, output_final_state, state_v_first, cu_seqlens, options, backend, recurrent=True)


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """`chunk_gla` for a few tokens, where `gk` is its `g`."""
    refuse(gv=gv, reverse=reverse)
    check_qkv(q, k, v)
    x = Inputs(q, k, v, None if gk is None else gates.per_key("gk", gk, q, v), state=initial_state)
    return run(x, scale, output_final_state, state_v_first, cu_seqlens, options, backend, recurrent=True)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """`chunk_gated_delta_rule` for a few tokens. `gk` adds a decay for each key channel; beta defaults to 1."""
    refuse(gv=gv)
    check_qkv(q, k, v)
    if g is not None or use_gate_in_kernel:
        g = gates.activated_decay(gates.per_head("g", g, q, v), use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        gk = gates.per_key("gk", gk, q, v)
        g = gk if g is None else gates.widened(gk) + g[..., None]
    beta = v.new_ones(v.shape[:3]) if beta is None else gates.per_head("beta", beta, q, v)
    beta = gates.activated_beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    x, shared = Inputs(q, k, v, g, beta, state=initial_state), (output_final_state, state_v_first, cu_seqlens, options)
    return run(x, scale, *shared, backend, l2norm=use_qk_l2norm_in_kernel, recurrent=True)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """`chunk_kda` for a few tokens."""
    check_qkv(q, k, v)
    g = gates.activated_decay(gates.per_key("g", g, q, v), use_gate_in_kernel, A_log, dt_bias, lower_bound)
    beta = gates.activated_beta(gates.per_head("beta", beta, q, v), use_beta_sigmoid_in_kernel, allow_neg_eigval)
    x, shared = Inputs(q, k, v, g, beta, state=initial_state), (output_final_state, state_v_first, cu_seqlens, options)
    return run(x, scale, *shared, backend, l2norm=use_qk_l2norm_in_kernel, recurrent=True)


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """`chunk_gdn2` for a few tokens."""
    check_qkv(q, k, v)
    g = gates.activated_decay(gates.per_key("g", g, q, v), use_gate_in_kernel, A_log, dt_bias, lower_bound)
    x = Inputs(q, k, v, g, gates.per_key("b", b, q, v), gates.per_value("w", w, q, v), initial_state)
    shared = (output_final_state, state_v_first, cu_seqlens, options)
    return run(x, scale, *shared, backend, l2norm=use_qk_l2norm_in_kernel, recurrent=True)
