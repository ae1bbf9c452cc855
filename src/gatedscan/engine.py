"""The recurrence as two registered operators, which autograd, torch.compile and CUDA graphs all see through.

An operator takes as long to dispatch as a small call's kernels do to run. So where only autograd is watching, the same
functions are called without it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gatedscan import chunked, dispatch
from gatedscan.call import Inputs, Settings, state_shape


def run(x: Inputs, settings: Settings, recurrent: bool) -> tuple[Tensor, Tensor | None]:
    """The arguments have been checked. `recurrent` picks the token-by-token kernel for the forward pass."""
    final: Tensor | None
    compiling, given = torch.compiler.is_compiling(), [y for y in x if y is not None]
    if not compiling and not _kernels_serve(x.q):
        dispatch.without_kernels(settings)
        output, final = chunked.forward(x, settings)  # Plain autograd serves more of PyTorch than an operator does.
    elif not compiling and _has_tangents(given):
        raise NotImplementedError("gatedscan's kernels have no forward-mode derivative; use backward(), or the CPU")
    elif _watched((*given, settings.cu_seqlens)):
        output, final, *_ = _forward_operator(*x, *settings, recurrent)
    elif torch.is_grad_enabled() and any(y.requires_grad for y in given):
        output, final, *_ = _Recurrence.apply(*x, *settings, recurrent)
    else:
        output, final, _ = _in_kernels(x, settings, recurrent)
    return output, final if settings.final_state else None


def _kernels_serve(q: Tensor) -> bool:
    return q.is_cuda


def _has_tangents(tensors: list[Tensor]) -> bool:
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(y).tangent is not None for y in tensors)


def _watched(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a tracer, a mode, a transform or a kind of tensor needs the dispatcher."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or any(y is not None and not _plain(y) for y in tensors)
    )


def _plain(y: Tensor) -> bool:
    """Whether its memory holds its values."""
    return type(y) is Tensor and torch._C._has_storage(y) and not (y.is_neg() or y._is_zerotensor())


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    b: Tensor | None,
    w: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    l2norm: bool,
    v_first: bool,
    final_state: bool,
    backend: str,
    recurrent: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the final state, and the two that the backward pass keeps. Those that are absent are empty."""
    x, settings = Inputs(q, k, v, g, b, w, state), Settings(cu_seqlens, scale, l2norm, v_first, final_state, backend)
    final: Tensor | None
    kept = None
    if not _kernels_serve(q):
        dispatch.without_kernels(settings)
        output, final = chunked.forward(x, settings)
    else:
        output, final, kept = _in_kernels(x, settings, recurrent)
    pairs, starts = kept or (q.new_empty(0), _no_state(v))
    return output, final if final_state and final is not None else _no_state(v), pairs, starts


def _in_kernels(x: Inputs, settings: Settings, recurrent: bool) -> tuple[Tensor, Tensor | None, Any]:
    from gatedscan import portable  # Importing Triton is slow, and only a GPU needs it.

    dispatch.check(x, settings)
    if recurrent:
        return *portable.decode(x, settings), None
    return dispatch.for_forward(x, settings).forward(x, settings)


def _no_state(v: Tensor) -> Tensor:
    return v.new_empty(0, dtype=torch.promote_types(v.dtype, torch.float32))


_forward_operator = torch.library.custom_op("gatedscan::forward", _forward, mutates_args=())


@_forward_operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, settings, recurrent = _unpack(arguments)
    pairs, starts = x.q.new_empty(0), _no_state(x.v)
    if _kernels_serve(x.q) and not recurrent:
        pairs_shape, starts_shape = dispatch.kept_shapes(x, settings)
        pairs, starts = pairs.new_empty(pairs_shape), starts.new_empty(starts_shape)
    final = _no_state(x.v).new_empty(state_shape(x, settings) if settings.final_state else 0)
    return x.v.new_empty(x.v.shape), final, pairs, starts


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    b: Tensor | None,
    w: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    l2norm: bool,
    v_first: bool,
    backend: str,
    pairs: Tensor | None,
    starts: Tensor | None,
    d_output: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    """A gradient for each of the first seven arguments that is given."""
    x, settings = Inputs(q, k, v, g, b, w, state), Settings(cu_seqlens, scale, l2norm, v_first, backend=backend)
    if not _kernels_serve(q):
        return chunked.backward(x, settings, d_output, d_final)
    from gatedscan import portable

    kept = None if pairs is None or starts is None else portable.Kept(pairs, starts)
    return dispatch.for_backward(x, settings, d_final).backward(x, settings, kept, d_output, d_final)


_backward_operator = torch.library.custom_op("gatedscan::backward", _backward, mutates_args=())


@_backward_operator.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [y.new_empty(y.shape) for y in arguments[: len(Inputs._fields)] if y is not None]


def _unpack(arguments: tuple[Any, ...]) -> tuple[Inputs, Settings, bool]:
    count = len(Inputs._fields)
    return Inputs(*arguments[:count]), Settings(*arguments[count:-1]), arguments[-1]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, settings, recurrent = _unpack(inputs)
    ctx.save_for_backward(*x, settings.cu_seqlens, *((None, None) if recurrent else output[2:]))
    ctx.settings = settings._replace(cu_seqlens=None)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_output: Tensor | None, d_final: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    *tensors, cu_seqlens, pairs, starts = ctx.saved_tensors
    x, settings = Inputs(*tensors), ctx.settings
    d_output = torch.zeros_like(x.v) if d_output is None else d_output
    d_final = d_final if settings.final_state else None
    options = (settings.scale, settings.l2norm, settings.v_first, settings.backend)
    # The operator refuses a second derivative, which would otherwise be a silent zero.
    backward = _backward_operator if torch.is_grad_enabled() or _watched((*x, d_output, d_final)) else _backward
    found = iter(backward(*x, cu_seqlens, *options, pairs, starts, d_output, d_final))
    return *(None if y is None else next(found) for y in x), *[None] * (len(Settings._fields) + 1)


_forward_operator.register_autograd(_differentiate, setup_context=_remember)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        _remember(ctx, arguments, results := _forward(*arguments))
        return results

    backward = staticmethod(_differentiate)
