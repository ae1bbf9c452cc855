"""The script's part for indices past 2^31."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernelvet.counterexample.show import (
    DEVICE,
    FRESH,
    arguments,
    call,
    fault,
    named,
    run,
    seed,
    settings,
    wrong_values,
)


class Filling(TorchDispatchMode):
    """Fresh memory may still hold the reference's answer. Bytes of 255 are a NaN in every float dtype."""

    supports_higher_order_operators = True
    ignore_compile_internals = classmethod(lambda cls: True)  # type: ignore[assignment]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if type(out) is torch.Tensor and not out.is_meta and func.__name__.partition(".")[0] in FRESH:
            out.untyped_storage().fill_(255)  # type: ignore[attr-defined]
        return out


def repeated(inputs: Any) -> Any:
    """The stored batch, again and again."""
    if settings["device"] == "cuda" and DEVICE != "cuda":
        raise RuntimeError("a batch this long needs a GPU")
    total, batched = run["repeat"]["total"], iter(run["repeat"]["batched"])

    def grown(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.expand(total // len(tensor), *tensor.shape).reshape(total, *tensor.shape[1:])

    return tree_map_only(torch.Tensor, lambda tensor: grown(tensor) if next(batched) else tensor, inputs)


def compared(outputs: dict[str, Any]) -> dict[str, Any]:
    """A few entries of each output. Where entries depend on one another, only a NaN is known to be wrong."""
    total, rows = run["repeat"]["total"], run["repeat"]["rows"]
    if not rows:
        count = sum(bool(tensor.sum().isnan()) for tensor in outputs.values())
        return {"the count of outputs that hold NaN": torch.tensor(count)}
    print(f"a first index below counts among the entries {rows} of {total}")
    return {key: tensor[rows] if tensor.shape[:1] == (total,) else tensor for key, tensor in outputs.items()}


def spread(inputs: Any) -> Any:
    """The same values as columns of one wide matrix, whose first and last rows lie 2^31 elements apart."""
    chosen = [t for t in named(inputs).values() if t.is_floating_point() and t.dim() > 1 and len(t) > 2]
    chosen = [tensor for tensor in chosen if tensor.dtype == chosen[0].dtype]
    widths = [-(-tensor[0].numel() // 64) * 64 for tensor in chosen]
    row, views = sum(widths), {}
    matrix = chosen[0].new_empty(2**31 + row * max(map(len, chosen)))
    for index, tensor in enumerate(chosen):
        step = -(-(2**31) // ((len(tensor) - 1) * row)) * row
        strides = (step, *torch.empty(tensor.shape[1:], device="meta").stride())
        views[id(tensor)] = matrix.as_strided(tensor.shape, strides, sum(widths[:index])).copy_(tensor).detach()
    return tree_map_only(torch.Tensor, lambda tensor: views.get(id(tensor), tensor), inputs)


def results(model: Any, role: str) -> dict[str, Any]:
    """What the call returns. The reference is given the same input, and must be right."""
    torch.cuda.empty_cache()
    inputs = arguments(run["calls"][0], role)
    if run["repeat"]:
        inputs = repeated(inputs)
    if run["far"]:
        inputs = spread(inputs)
    seed(run["calls"][0]["seed"])
    with Filling():
        outputs = call(model, inputs, role)
    if DEVICE == "cuda":
        torch.ones(1, device=DEVICE)  # A failed launch in an extension is reported by the next launch.
        torch.cuda.synchronize()
    print(f"the {role} returns")
    if run["repeat"]:
        outputs = compared(outputs)
    outputs = {key: tensor.detach().cpu() for key, tensor in outputs.items()}
    right = fault["expected"]
    if role == "reference" and wrong_values(outputs[fault["output"]], right, right, 4 * fault["allowed"]):
        raise RuntimeError("the reference is not right at this size either")
    return outputs
