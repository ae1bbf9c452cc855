"""What a task costs at some sizes, found without paying for it."""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kernelvet.construction import model_tensors
from kernelvet.task.task import Variant, cuda_as
from kernelvet.tensors import RECURRENT, Watcher, flag, map_tensors, named_outputs, op_name, tensors_in

Shape = tuple[int, ...]

# Below this cost a real run is quicker than the meta device, whose first use takes two seconds of imports.
QUICK = 2**22
_REAL_AT_MOST = 2**28
_STEP = 256
_MOST_STEPS = 4500  # at other sizes, unless the task itself takes as many
_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_ALONG_A_DIMENSION = frozenset({"_softmax", "_log_softmax", "_safe_softmax", "cumsum", "logcumsumexp"})
_NORMALISING = frozenset({"native_layer_norm", "native_group_norm", "native_batch_norm", "_fused_rms_norm"})
_REDUCING = frozenset(
    {"sum", "nansum", "mean", "var", "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm", "norm", "trace"}
    | {"avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "nll_loss_forward"}
    | {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
)
_SCATTERING = frozenset({"index_put", "index_add", "scatter_add", "scatter_reduce"})
_MOVING = re.compile(
    r"clone|(_to_)?copy|cat|stack|flip|roll|repeat(_interleave)?|tri[lu]|(_unsafe_)?index(_select|_copy|_fill)?|gather"
    r"|take|embedding|scatter|(select|slice|masked)_scatter|masked_(fill|select)|where|diag_embed|\w+_pad(_nd|\dd)|im2col"
    r"|\w+_(un)?shuffle|_?upsample_nearest\w+|max_unpool\dd|(new_)?(zeros?|ones|full|empty\w*)(_like)?|fill|eye|arange"
    r"|scalar_tensor|_unsafe_view|unsafe_split\w*|block_diag|_local_scalar_dense|resize|set"
)


@dataclass(frozen=True)
class Measure:
    inputs: tuple[Shape, ...]
    weights: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    arguments: str  # the constructor's, to tell whether one model serves two variants
    cost: int  # elements touched, plus an eighth of the multiply-adds, plus a fixed charge for each operation
    largest: int  # elements in the largest tensor
    reduction: int  # terms in the longest sum
    steps: int  # operations
    made: int  # elements in the largest tensor that a call makes
    folds: int  # operations that make fewer values out of more, as sums and pools do; products aside
    on_meta: bool = False  # it ran with no values


class _TooCostly(BaseException):
    pass


class _TooLong(BaseException):
    """A Python loop over a dimension that has grown."""


class _Meter(Watcher):
    def __init__(self, limit: float, most_steps: float) -> None:
        super().__init__()
        self.limit, self.most_steps = limit, most_steps
        self.cost = self.largest = self.reduction = self.steps = self.folds = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        name = op_name(func).removesuffix("_")
        if self.cost + _predicted(func, name, args) > self.limit:
            raise _TooCostly
        if name == "convolution" and args[0].is_meta:  # The meta device does not check the channels.
            x, weight, transposed, groups = args[0], args[1], args[6], args[8]
            if x.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups):
                raise ValueError("the input's channels do not match the weight's")
        self.steps += 1
        if self.steps > self.most_steps:
            raise _TooLong
        result = func(*args, **(kwargs or {}))
        if outputs := tensors_in(result):
            size = outputs[0].numel()
            terms = _terms(name, args, outputs)
            contracts = name in _MATMULS or name == "convolution" or "attention" in name
            self.cost += _STEP + size + (size * terms // 8 if contracts else 0)
            self.largest = max(self.largest, size)
            self.reduction = max(self.reduction, terms)
            if not contracts and isinstance(args[0] if args else None, torch.Tensor) and args[0].numel() > size:
                self.folds += not _MOVING.fullmatch(name)
        return result


def _predicted(func: Any, name: str, args: Any) -> int:
    """A bound on the result's size for the operations that can make much from little."""
    tensors = tensors_in(args)
    if name in _MATMULS:
        left, right = args[_MATMULS[name] :][:2]
        return left.numel() * (right.shape[-1] if right.dim() > 1 else 1) // min(8, max(1, left.shape[-1]))
    if name == "convolution" or "attention" in name or "cdist" in name:
        return int(tensors[0].numel() * tensors[1].numel() // max(1, 8 * tensors[0].shape[1]) ** 2)
    if name == "diag_embed":
        return int(args[0].numel() * args[0].shape[-1])
    if name in ("eye", "arange"):
        return math.prod(max(1, abs(int(arg))) for arg in args) * (int(args[0]) if name == "eye" else 1)
    if torch.Tag.pointwise in func.tags and tensors:
        return math.prod(np.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    for argument, value in zip(func._schema.arguments, args):
        if argument.name in ("size", "repeats"):
            return math.prod(value) * (args[0].numel() if argument.name == "repeats" else 1)
    return max((tensor.numel() for tensor in tensors), default=0)


def _terms(name: str, args: Any, outputs: list[torch.Tensor]) -> int:
    if name in _MATMULS:
        return int(args[_MATMULS[name]].shape[-1])
    if name == "convolution":
        return convolution_terms(args[1], args[3], args[6], args[8])
    if "attention" in name:
        return int(args[1].shape[-2])
    if name in _ALONG_A_DIMENSION:
        return int(args[0].shape[args[1]]) if args[0].dim() else 1
    if name in _NORMALISING:
        return int(args[0].numel() // outputs[1].numel()) if outputs[1].numel() else 0
    if name in _REDUCING:
        return int(args[0].numel() // max(1, outputs[0].numel()))
    if name in _SCATTERING:
        return int(tensors_in(args)[1].numel())
    return 0


def arithmetic(func: Any, args: Any, outputs: list[torch.Tensor]) -> int:
    """An operation's work, in the units of `Measure.cost`. Moving, casting and filling are none."""
    name, touched = op_name(func).removesuffix("_"), tensors_in(args) + outputs
    placing = name == "index_put" and not (len(args) > 3 and args[3])
    if func.is_view or placing or _MOVING.fullmatch(name) or not touched:
        return 0
    contracts = name in _MATMULS or name == "convolution" or "attention" in name
    return max(t.numel() for t in touched) + (outputs[0].numel() * _terms(name, args, outputs) // 8 if contracts else 0)


def convolution_terms(weight: torch.Tensor, stride: list[int], transposed: bool, groups: int) -> int:
    """The products in one output element of a convolution."""
    if not transposed:
        return math.prod(weight.shape[1:])
    taps = math.prod(math.ceil(size / stride[axis % len(stride)]) for axis, size in enumerate(weight.shape[2:]))
    return weight.shape[0] // groups * taps


def measure(variant: Variant, own: Measure | None = None) -> Measure:
    """Raises whatever the reference raises at these sizes. `own` is the measure of the task's own sizes, if known."""
    most_steps = max(_MOST_STEPS, 1.25 * own.steps) if own else math.inf
    quick = QUICK if own is None or own.cost < QUICK else QUICK / 64
    try:
        with contextlib.suppress(_TooCostly), _UnrolledOnce(meter := _Meter(quick, most_steps)):
            return _run(variant, "cpu", meter)
        # The meta device has no values, and the reference may need them. Then a real run tells.
        # If the task's own sizes needed no values, a failure without them is a refusal.
        excused = () if own and own.on_meta else (Exception,)
        with contextlib.suppress(*excused), _UnrolledOnce(meter := _Meter(math.inf, most_steps)):
            return replace(_run(variant, "meta", meter), on_meta=True)
        with contextlib.suppress(_TooCostly):
            return _run(variant, "cpu", _Meter(_REAL_AT_MOST, most_steps))
        return _run(variant, "cpu", _Meter(math.inf, most_steps), forward=False)
    except _TooLong:
        raise ValueError("the reference takes too many steps at these sizes") from None


class _UnrolledOnce(TorchFunctionMode):
    """An RNN on the meta device takes seconds. One time step gives its shapes, and its cost a step."""

    def __init__(self, meter: _Meter) -> None:
        super().__init__()
        self.meter = meter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in RECURRENT or not isinstance(args[3], bool):  # A packed sequence has other arguments.
            return func(*args, **(kwargs or {}))
        time = int(args[-1])  # batch_first
        length, before = args[0].shape[time], self.meter.cost
        with flag(torch.backends.mkldnn, "enabled", False):
            output, *states = func(args[0].narrow(time, 0, 1), *args[1:])
        self.meter.cost += (length - 1) * (self.meter.cost - before)
        return output.repeat_interleave(length, time, output_size=length), *states


def _run(variant: Variant, device: str, meter: _Meter, forward: bool = True) -> Measure:
    with torch.no_grad(), torch.device(device), cuda_as(device), meter:
        args, kwargs = variant.init_args()
        model = variant.build(*args, **kwargs)
        if isinstance(model, torch.nn.Module):
            model = model.to(device)
        inputs = map_tensors(lambda tensor: tensor.to(device), variant.inputs(lambda draw, tensor: None, 0))
        shapes = _shapes(tensors_in(inputs))
        drawn, meter.cost, meter.reduction, meter.largest = meter.largest, 0, 0, 0
        outputs = named_outputs(model(*inputs)) if forward else {}
    weights = _shapes([tensor for _, tensor, _ in model_tensors(model)])
    held = [math.prod(shape) for shape in shapes + weights]
    cost = meter.cost + sum(held) if forward else max(_REAL_AT_MOST, 8 * sum(held))
    arguments = repr(map_tensors(lambda tensor: tuple(tensor.shape), (args, kwargs)))
    largest = max([drawn, meter.largest, *held])
    results = _shapes(list(outputs.values()))
    counts = (meter.reduction, meter.steps, meter.largest, meter.folds)
    return Measure(shapes, weights, results, arguments, cost, largest, *counts)


def _shapes(tensors: list[torch.Tensor]) -> tuple[Shape, ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors)
