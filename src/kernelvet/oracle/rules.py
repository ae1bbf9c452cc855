"""How each ATen operation errs. Fused operations are taken apart into the steps that a kernel would make."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelvet.oracle.noise import Arithmetic, is_power_of_two
from kernelvet.task.measure import convolution_terms

aten = torch.ops.aten

# A rule gets the arithmetic, the operation (with overrides by argument name), and its arguments by name.
Call = Callable[..., Any]
Rule = Callable[[Arithmetic, Call, dict[str, Any]], Any]
RULES: dict[str, Rule] = {}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A small change of the input can change these results by a whole step.
STEPS = _names(
    "floor ceil round trunc frac sign sgn heaviside gt ge lt le eq ne argmax argmin argsort sort topk kthvalue median "
    "mode max min cummax cummin threshold hardshrink remainder fmod floor_divide bucketize searchsorted "
    "threshold_backward hardtanh_backward leaky_relu_backward max_pool2d_with_indices max_pool3d_with_indices"
)
# These only move, choose or make values.
EXACT = (STEPS - _names("remainder fmod leaky_relu_backward sort topk kthvalue")) | _names(
    "abs neg relu relu6 hardtanh clamp clamp_min clamp_max clip maximum minimum fmax fmin amax amin aminmax nanmedian "
    "where masked_fill masked_scatter masked_select nan_to_num copysign clone cat stack flip roll repeat tril triu "
    "repeat_interleave index _unsafe_index index_select index_fill index_copy gather take embedding diag_embed "
    "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d adaptive_max_pool2d adaptive_max_pool3d max_unpool2d max_unpool3d im2col pixel_shuffle "
    "pixel_unshuffle channel_shuffle upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d zero zeros zeros_like new_zeros "
    "ones ones_like new_ones eye fill full full_like new_full scalar_tensor select_backward slice_backward "
    "diagonal_backward select_scatter slice_scatter unsafe_split unsafe_split_with_sizes complex block_diag _unique2"
)
CONTRACTIONS = _names("mm bmm mv dot vdot addmm baddbmm addmv convolution convolution_backward")
# These hide noise of one sign.
KINKS = _names("relu clamp clamp_min clamp_max hardtanh maximum minimum hardsigmoid hardswish softshrink leaky_relu")
EXTREMES = _names("max min amax amin argmax argmin topk max_pool2d_with_indices max_pool3d_with_indices")
GELUS = _names("gelu")


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _size(value: Any) -> Any:
    return value.abs() if isinstance(value, Tensor) and value.dtype != torch.bool else abs(value * 1.0)


def _dims(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return [d % max(1, x.dim()) for d in dims]


# Pointwise operations


@rule(
    "_to_copy copy div true_divide reciprocal sqrt rsqrt square leaky_relu leaky_relu_backward _prelu_kernel "
    "native_dropout_backward arange linspace hypot ldexp"
)
def _rounded(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return call() if is_power_of_two(a.get("other")) else n.round(call())


@rule("mul")
def _mul(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return n.multiply(a["self"], a["other"])


@rule("add sub rsub")
def _add(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y = call()
    return n.round(y, torch.minimum(y.new_ones(()).abs() * _size(a["self"]), y.new_ones(()).abs() * _size(a["other"])))


@rule("addcmul addcdiv lerp remainder fmod softshrink silu mish hardswish glu")
def _beside_input(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y = call()
    x = a["self"].chunk(2, a["dim"])[0] if "dim" in a else a["self"]
    return n.round(y, _size(x) + _size(a.get("end", 0.0)))


@rule("gelu")
def _gelu(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    tanh_form = (a["approximate"] == "tanh") != n.model.other_gelu
    return n.round(call(approximate="tanh" if tanh_form else "none"), a["self"].abs())


@rule(
    "tanh sigmoid erf erfc erfinv log log2 log10 log1p expm1 softplus hardsigmoid elu celu logit atan atan2 asin acos "
    "asinh acosh atanh sinc lgamma digamma log_sigmoid_forward _thnn_fused_lstm_cell _thnn_fused_gru_cell"
)
def _bounded(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    """Any of these may be built from another by adding 1, which costs an absolute error."""
    y = call()
    return tuple(n.round(part, 1.0) for part in y) if isinstance(y, tuple) else n.round(y, 1.0)


@rule("exp")
def _exp(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return n.exp(a["self"])


@rule("exp2 sinh cosh")
def _growing(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y = call()
    return n.round(y, 1 + y.abs() * a["self"].abs())


@rule("sin cos tan")
def _periodic(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y = call()
    return n.round(y, (1 + a["self"].abs()) * (1 + y.abs() ** 2))


@rule("pow")
def _pow(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y = call()
    if isinstance(a["exponent"], int | float) and a["exponent"] in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        return n.round(y)
    return n.round(y, torch.xlogy(y.abs(), y.abs()).abs() + y.abs())


@rule("logaddexp logaddexp2 xlogy xlog1py")
def _logarithmic_pair(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return n.round(call(), 1.0 + torch.as_tensor(_size(a["self"])).nan_to_num(0.0, 0.0))


@rule(
    "gelu_backward silu_backward mish_backward tanh_backward sigmoid_backward softplus_backward elu_backward "
    "hardswish_backward hardsigmoid_backward log_sigmoid_backward"
)
def _slope(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return n.round(call(), 2 * a["grad_output"].abs())


# Orderings


@rule("sort topk kthvalue")
def _ordering(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    """PyTorch leaves the order of ties open, so each run meets them in another."""
    x, dim = a["self"], a["dim"]
    if a.get("stable") or not x.dim():
        return call()
    order = n.shuffled(x.shape[dim]).to(x.device)
    values, indices = call(self=x.index_select(dim, order))
    if a.get("sorted") is False:
        among = n.shuffled(values.shape[dim]).to(x.device)
        values, indices = values.index_select(dim, among), indices.index_select(dim, among)
    return values, order[indices]


# Sums


@rule("sum")
def _sum(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return n.sum(a["self"] * 1.0, _dims(a["self"], a.get("dim")), a.get("keepdim", False))


@rule("nansum")
def _nansum(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return _sum(n, call, {**a, "self": a["self"].masked_fill(a["self"].isnan(), 0)})


@rule("mean")
def _mean(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return n.mean(a["self"], _dims(a["self"], a.get("dim")), a.get("keepdim", False))


@rule("trace")
def _trace(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return n.sum(a["self"].diagonal(), [0], False)


@rule("cumsum")
def _cumsum(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    return n.cumsum(a["self"] * 1.0, a["dim"])


@rule("prod cumprod")
def _product(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y, x = call(), a["self"]
    count = x.numel() if a.get("dim") is None or not x.dim() else x.shape[a["dim"]]
    return n.round(y, y.abs() * (math.sqrt(count) + (count / 8 if n.patterned else 0)))


@rule("logcumsumexp")
def _logcumsumexp(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y = call()
    return n.accumulate(y, a["self"].shape[a["dim"]], lambda: 1 + y.abs())


def _moments(n: Arithmetic, x: Tensor, dims: list[int], correction: float = 0) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance."""
    count = math.prod(x.shape[dim] for dim in dims)
    mean = n.mean(x, dims)
    centred = n.add(x, -mean)
    variance = n.sum(n.round(centred.square()) / max(count - correction, 0), dims)
    # Welford's method rounds its running mean, which costs the variance |mean| * std.
    welford = mean.abs() * variance.abs().sqrt() * (n.u_sum / n.u)
    return mean, centred, n.round(variance, welford).clamp_min(0)


def _spread(root: bool, with_mean: bool) -> Rule:
    def spread(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
        dims = _dims(a["self"], a.get("dim"))
        correction = a["correction"] if a.get("correction") is not None else int(a.get("unbiased", True))
        mean, _, variance = _moments(n, a["self"], dims, correction)
        result = n.round(variance.sqrt()) if root else variance
        return (result, mean) if with_mean else result

    return spread


RULES.update(var=_spread(False, False), std=_spread(True, False))
RULES.update(var_mean=_spread(False, True), std_mean=_spread(True, True))


@rule("linalg_vector_norm norm")
def _norm(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    order = next((a[key] for key in ("ord", "p") if a.get(key) is not None), 2)
    if order == 0 or math.isinf(order):
        return call()
    return n.round(n.sum(n.round(a["self"].abs() ** order), _dims(a["self"], a.get("dim"))) ** (1 / order))


def _shifted_exp(n: Arithmetic, x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    top = x.amax(dims, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    shifted = n.add(x, -top)
    exponentials = n.exp(shifted)
    return top, shifted, exponentials, n.sum(exponentials, dims)


@rule("_softmax _safe_softmax")
def _softmax(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    _, _, exponentials, total = _shifted_exp(n, a["self"], _dims(a["self"], a["dim"]))
    y = n.round(exponentials / total)
    return y if "half_to_float" in a else y.masked_fill(total == 0, 0)


@rule("_log_softmax")
def _log_softmax(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    _, shifted, _, total = _shifted_exp(n, a["self"], _dims(a["self"], a["dim"]))
    return n.add(shifted, -n.log(total))


@rule("logsumexp")
def _logsumexp(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    top, _, _, total = _shifted_exp(n, a["self"], _dims(a["self"], a["dim"]))
    return n.add(top, n.log(total))


# Normalisations


def _affine(n: Arithmetic, y: Tensor, a: dict[str, Any], shape: list[int] | None = None) -> Tensor:
    weight, bias = a["weight"], a.get("bias")
    if weight is not None:
        y = n.round(y * weight.reshape(shape or weight.shape))
    return y if bias is None else n.add(y, bias.reshape(shape or bias.shape))


def _normalised(n: Arithmetic, x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    mean, centred, variance = _moments(n, x, dims)
    inverse = n.round((variance + eps).rsqrt())
    return n.round(centred * inverse), mean, inverse


def _trailing(a: dict[str, Any]) -> list[int]:
    return list(range(a["input"].dim() - len(a["normalized_shape"]), a["input"].dim()))


def _per_channel(x: Tensor) -> list[int]:
    return [x.shape[1], *[1] * (x.dim() - 2)]


@rule("native_layer_norm")
def _layer_norm(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y, mean, inverse = _normalised(n, a["input"], _trailing(a), a["eps"])
    return _affine(n, y, a), mean, inverse


@rule("_fused_rms_norm")
def _rms_norm(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    eps = 2 * n.u_sum if a["eps"] is None else a["eps"]
    inverse = n.round((n.mean(n.round(a["input"].square()), _trailing(a)) + eps).rsqrt())
    return _affine(n, n.round(a["input"] * inverse), a), inverse


@rule("native_group_norm")
def _group_norm(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    x = a["input"]
    y, mean, inverse = _normalised(n, x.reshape(a["N"], a["group"], -1), [2], a["eps"])
    return _affine(n, y.reshape(x.shape), a, _per_channel(x)), mean, inverse


@rule("native_batch_norm cudnn_batch_norm")
def _batch_norm(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    x, eps = a["input"], a["eps" if "eps" in a else "epsilon"]
    shape = _per_channel(x)
    if a["training"]:
        y, mean, inverse = _normalised(n, x, [0, *range(2, x.dim())], eps)
        count, share = x.numel() // x.shape[1], a["momentum" if "momentum" in a else "exponential_average_factor"]
        variance = (inverse**-2 - eps) * count / max(1, count - 1)
        for running, batch in ((a["running_mean"], mean), (a["running_var"], variance)):
            if running is not None:
                running.copy_(n.add(n.round(running * (1 - share)), n.round(batch.flatten() * share)))
    else:
        mean, inverse = a["running_mean"].reshape(shape), n.round((a["running_var"].reshape(shape) + eps).rsqrt())
        y = n.round(n.add(x, -mean) * inverse)
    return _affine(n, y, a, shape), mean, inverse


# Products


def _matmul(left: str, right: str) -> Rule:
    def matmul(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
        bias = a["self"] * a["beta"] if a.get("beta") else None
        return n.contract(torch.matmul, a[left] * a.get("alpha", 1), a[right], a[left].shape[-1], bias)

    return matmul


RULES.update(mm=_matmul("self", "mat2"), bmm=_matmul("self", "mat2"), addmm=_matmul("mat1", "mat2"))
RULES.update(mv=_matmul("self", "vec"), addmv=_matmul("mat", "vec"), baddbmm=_matmul("batch1", "batch2"))
RULES.update(dot=_matmul("self", "tensor"))


@rule("convolution")
def _convolution(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    bias = None if a["bias"] is None else a["bias"].reshape(-1, *[1] * (a["weight"].dim() - 2))
    count = convolution_terms(a["weight"], a["stride"], a["transposed"], a["groups"])
    return n.contract(lambda x, w: call(input=x, weight=w, bias=None), a["input"], a["weight"], count, bias)


@rule("convolution_backward")
def _convolution_backward(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    grad, x, weight = a["grad_output"], a["input"], a["weight"]

    def to_input(g: Tensor, w: Tensor) -> Any:
        return call(grad_output=g, weight=w, output_mask=[True, False, False])[0]

    def to_weight(g: Tensor, i: Tensor) -> Any:
        return call(grad_output=g, input=i, output_mask=[False, True, False])[1]

    wanted = a["output_mask"]
    return (
        n.contract(to_input, grad, weight, weight.numel() // x.shape[1]) if wanted[0] else None,
        n.contract(to_weight, grad, x, grad.numel() // grad.shape[1]) if wanted[1] else None,
        n.sum(grad, [0, *range(2, grad.dim())], False) if wanted[2] else None,
    )


# Other operations that add up their input's elements with positive weights

_SUMMED = ("self", "src", "source", "values", "grad_output", "grad_in", "weight")


@rule(
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool3d upsample_linear1d "
    "upsample_bilinear2d upsample_trilinear3d col2im index_add index_put _index_put_impl scatter scatter_add "
    "embedding_dense_backward unfold_backward avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
    "_adaptive_avg_pool3d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward"
)
def _weighted_sum(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    y = call()
    if a.get("accumulate") is False or ("value" in a and "reduce" not in a):
        return y
    data = {key: a[key] for key in _SUMMED if isinstance(a.get(key), Tensor)}
    if "kernel_size" in a:
        count = math.prod(a["kernel_size"]) ** (max(1, y.dim() - 2) if len(a["kernel_size"]) == 1 else 1)
    elif "output_size" in a:
        # Interpolation weights come from coordinates, which are rounded at the size of the image.
        count = max(a["output_size"]) ** 2 if "align_corners" in a else a["self"].numel() // max(1, y.numel()) + 1
    else:
        count = int(call(**{key: torch.ones_like(value) for key, value in data.items()}).abs().amax()) + 1
    return n.accumulate(y, count, lambda: call(**{key: value.abs() for key, value in data.items()}).abs())


# Losses


def _reduced(n: Arithmetic, losses: Tensor, reduction: int) -> Tensor:
    reduce = (None, n.mean, n.sum)[reduction]
    return losses if reduce is None else reduce(losses, _dims(losses, None), False)


@rule("mse_loss smooth_l1_loss huber_loss")
def _distance_loss(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    difference = n.add(a["self"], -a["target"])
    return _reduced(n, n.round(call(self=difference, target=torch.zeros_like(difference), reduction=0)), a["reduction"])


@rule("binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss")
def _logarithmic_loss(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    beside = (1 + a["self"].abs()) * (1 + a["target"].abs())
    return _reduced(n, n.round(call(reduction=0), beside), a["reduction"])


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(n: Arithmetic, call: Call, a: dict[str, Any]) -> Any:
    total_weight = call()[1]
    losses = n.round(call(reduction=0)[0])
    if a["reduction"] == 1:
        return _reduced(n, losses / total_weight, 2), total_weight
    return _reduced(n, losses, a["reduction"]), total_weight
