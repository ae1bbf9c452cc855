"""One call of a model, made the same way for the reference and the candidate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from kernelvet.construction import model_tensors
from kernelvet.tensors import map_tensors, named_inputs, named_outputs


class NoBackward(Exception):
    """The outputs pass through no backward of the model's own."""


def forward(model: Any, inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
    with torch.no_grad():
        return named_outputs(model(*inputs))


def afterwards(inputs: Sequence[Any], names: Sequence[str], wanted: Sequence[str]) -> dict[str, torch.Tensor]:
    """Inputs that the call may have written to, as further outputs."""
    given = named_inputs(inputs, names)
    return {f"{name} after the call": given[name] for name in wanted}


def backward(
    model: Any,
    inputs: Sequence[Any],
    names: Sequence[str],
    weights: Mapping[str, str],
    seed: int,
    own_only: bool,
    lent: dict[str, tuple[torch.Tensor, torch.Tensor]] | None = None,
    strided: bool = False,
) -> dict[str, torch.Tensor]:
    """The outputs, and the gradient of every float input and of `weights` (label to name) for a random upstream.

    `lent` receives each tensor that the model was handed, beside a copy from before. With `strided`, the inputs keep
    their gaps, and the upstream gradients have a step of 2.
    """
    given, lent = named_inputs(inputs, names), {} if lent is None else lent
    sources = {f"gradient of {name}": t.requires_grad_() for name, t in given.items() if t.is_floating_point()}
    held = {name: tensor for name, tensor, role in model_tensors(model) if role == "parameter"}
    sources.update({f"gradient of weight {label}": held[name] for label, name in weights.items() if name in held})
    with torch.enable_grad():
        # Cloned, because a model may work in place and a leaf may not be overwritten.
        copies = map_tensors(_with_its_strides if strided else torch.Tensor.clone, list(inputs))
        lent |= {name: (given[name], copy) for name, copy in named_inputs(copies, names).items()}
        outputs = named_outputs(model(*copies))
    if own_only and not _has_own_backward(outputs.values()):
        raise NoBackward
    generator = torch.Generator().manual_seed(seed)
    upstream = [torch.randn(out.shape, generator=generator, device="cpu").to(out) for out in outputs.values()]
    upstream = [torch.stack([grad, grad * torch.nan], -1)[..., 0] if strided else grad for grad in upstream]
    lent |= {f"the upstream gradient of {name}": (grad.clone(), grad) for name, grad in zip(outputs, upstream)}
    pairs = [(out, grad) for out, grad in zip(outputs.values(), upstream) if out.requires_grad]
    results = {name: tensor.detach().clone() for name, tensor in outputs.items()}
    gradients: Sequence[torch.Tensor | None] = [None] * len(sources)
    if pairs and sources:
        roots, seeds = zip(*pairs)
        gradients = torch.autograd.grad(roots, list(sources.values()), seeds, allow_unused=True)
    for (name, source), gradient in zip(sources.items(), gradients):
        results[name] = torch.zeros_like(source.detach()) if gradient is None else gradient
    return results


def _with_its_strides(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.clone()
        if 0 in tensor.stride()
        else tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    )


def _has_own_backward(outputs: Any) -> bool:
    pending, seen = [tensor.grad_fn for tensor in outputs], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, BackwardCFunction):
            function, stock = node._forward_cls, torch.autograd.Function  # type: ignore[attr-defined]
            if function.backward is not stock.backward or function.vjp is not stock.vjp:
                return True
        elif "CppNode" in node.name():
            return True
        pending.extend(parent for parent, _ in node.next_functions)
    return False
