"""Checks each member's gates, and applies the activations that fla offers as `use_*_in_kernel`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gatedscan.checks import check_shape, check_tensor


def per_head(name: str, gate: Tensor | None, q: Tensor, v: Tensor) -> Tensor:
    check_shape(name, gate, q, "[B, T, HV]", v.shape[:3])
    assert gate is not None
    return gate


def per_key(name: str, gate: Tensor | None, q: Tensor, v: Tensor) -> Tensor:
    check_shape(name, gate, q, "[B, T, HV, K]", (*v.shape[:3], q.shape[3]))
    assert gate is not None
    return gate


def per_value(name: str, gate: Tensor, q: Tensor, v: Tensor) -> Tensor:
    check_shape(name, gate, q, "[B, T, HV, V]", v.shape)
    return gate


def simple_decay(g: Tensor | None, g_gamma: Tensor | None, q: Tensor, v: Tensor) -> Tensor | None:
    if g_gamma is None:
        return None if g is None else per_head("g", g, q, v)
    if g is not None:
        raise ValueError("g and g_gamma are both given; pass one, or their sum as g")
    check_shape("g_gamma", g_gamma, q, "[HV]", v.shape[2:3])
    return widened(g_gamma).expand(v.shape[:3])


def activated_decay(
    g: Tensor, activate: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None
) -> Tensor:
    """-exp(A_log) * softplus(g + dt_bias) or, with a bound, lower_bound * sigmoid(exp(A_log) * (g + dt_bias))."""
    if not activate:
        return g
    if A_log is None and lower_bound is None:
        raise ValueError("use_gate_in_kernel=True needs A_log")
    x, rate = widened(g), None
    if dt_bias is not None:
        x = x + _parameter("dt_bias", dt_bias, g, g.shape[2:])
    if A_log is not None:
        rate = _parameter("A_log", A_log, g, (g.shape[2], 1)[: g.dim() - 2]).exp()
    if lower_bound is not None:
        return lower_bound * (x if rate is None else rate * x).sigmoid()
    assert rate is not None
    return -rate * F.softplus(x)


def activated_beta(beta: Tensor, activate: bool, allow_neg_eigval: bool) -> Tensor:
    if allow_neg_eigval and not activate:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True; or pass beta in (0, 2) yourself")
    if not activate:
        return beta
    beta = widened(beta).sigmoid()
    return 2 * beta if allow_neg_eigval else beta


def _parameter(name: str, values: Tensor, g: Tensor, shape: tuple[int, ...]) -> Tensor:
    check_tensor(name, values, g)
    count = shape[0] * (shape[1] if len(shape) > 1 else 1)
    if values.numel() != count:
        raise ValueError(f"{name} has {values.numel()} elements; beside g of shape {list(g.shape)} it needs {count}")
    return widened(values).reshape(shape)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
