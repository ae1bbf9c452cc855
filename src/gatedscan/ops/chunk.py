"""Training and prefill. docs/gatedscan.md describes the arguments.

`chunk_size`, `chunk_indices`, `safe_gate`, `disable_recompute`, `use_graph` and `max_num_seqs` tell fla how to work,
not what to compute. They are accepted, and have no effect.
"""

from typing import Any

from torch import Tensor

from gatedscan.call import Backend, Inputs
from gatedscan.checks import check_qkv
from gatedscan.ops import gates
from gatedscan.ops.common import NormalizedState, Result, linear_attention, refuse, run


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | NormalizedState | None = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | NormalizedState | None]:
    """Linear attention: S += k v^T. With `normalize`, a state is the pair (S, the sum of the keys)."""
    check_qkv(q, k, v)
    x = Inputs(q, k, v)
    return linear_attention(x, scale, initial_state, output_final_state, normalize, cu_seqlens, backend, False)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """SSD (Mamba-2): S = exp(g) S + k v^T, with g of [B, T, HV], or the same g_gamma of [HV] at every token."""
    check_qkv(q, k, v)
    x = Inputs(q, k, v, gates.simple_decay(g, g_gamma, q, v), state=initial_state)
    return run(x, scale, output_final_state, state_v_first, cu_seqlens, options, backend, cu_seqlens_cpu=cu_seqlens_cpu)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> Result:
    """GLA: S = diag(exp(g)) S + k v^T, with g of [B, T, HV, K]."""
    check_qkv(q, k, v)
    x = Inputs(q, k, v, gates.per_key("g", g, q, v), state=initial_state)
    return run(x, scale, output_final_state, state_v_first, cu_seqlens, {}, backend, cu_seqlens_cpu=cu_seqlens_cpu)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """Gated DeltaNet: S = exp(g) S, then S += beta k (v - S^T k)^T, with g and beta of [B, T, HV]."""
    refuse(cp_context=cp_context)
    check_qkv(q, k, v)
    if g is not None or use_gate_in_kernel:
        g = gates.activated_decay(gates.per_head("g", g, q, v), use_gate_in_kernel, A_log, dt_bias)
    beta = gates.activated_beta(gates.per_head("beta", beta, q, v), use_beta_sigmoid_in_kernel, allow_neg_eigval)
    x, shared = Inputs(q, k, v, g, beta, state=initial_state), (output_final_state, state_v_first, cu_seqlens, options)
    return run(x, scale, *shared, backend, l2norm=use_qk_l2norm_in_kernel, cu_seqlens_cpu=cu_seqlens_cpu)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """Kimi Delta Attention: Gated DeltaNet with a decay for each key channel, g of [B, T, HV, K]."""
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    check_qkv(q, k, v)
    g = gates.activated_decay(gates.per_key("g", g, q, v), use_gate_in_kernel, A_log, dt_bias, lower_bound)
    beta = gates.activated_beta(gates.per_head("beta", beta, q, v), use_beta_sigmoid_in_kernel, allow_neg_eigval)
    x, shared = Inputs(q, k, v, g, beta, state=initial_state), (output_final_state, state_v_first, cu_seqlens, options)
    return run(x, scale, *shared, backend, l2norm=use_qk_l2norm_in_kernel, cu_seqlens_cpu=cu_seqlens_cpu)


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
    backend: Backend = "auto",
    **options: Any,
) -> Result:
    """GDN-2: S = diag(exp(g)) S, then S += k (w v - S^T (b k))^T, with g, b of [B, T, HV, K] and w shaped as v."""
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    check_qkv(q, k, v)
    g = gates.activated_decay(gates.per_key("g", g, q, v), use_gate_in_kernel, A_log, dt_bias, lower_bound)
    x = Inputs(q, k, v, g, gates.per_key("b", b, q, v), gates.per_value("w", w, q, v), initial_state)
    shared = (output_final_state, state_v_first, cu_seqlens, options)
    return run(x, scale, *shared, backend, l2norm=use_qk_l2norm_in_kernel, cu_seqlens_cpu=cu_seqlens_cpu)
