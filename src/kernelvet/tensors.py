"""Small tensor tools that the judge and the runner share."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# All ones is a NaN in every float dtype, so whatever is computed from unwritten or stray memory shows.
FILLER = 0xFF
OTHER_FILLER = 0x5A  # about 1.5e16, and 203 in float16
INT32_END = 2**31
HALVES = (torch.float16, torch.bfloat16)
UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)  # type: ignore[attr-defined]
SPLIT_SUMS_IN_16_BITS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
_ACCUMULATING = frozenset({"convolution", "mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"})


class Watcher(TorchDispatchMode):
    """A dispatch mode that neither imports the compiler (two seconds) nor turns `torch.compile` off."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def op_name(func: Any) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return str(func.overloadpacket.__name__)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply `function` to every tensor in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in nested lists, tuples and mappings, with its subscripts."""
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from leaves(value[key], f"{path}[{key!r}]")
    else:
        yield path, value


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def named_inputs(arguments: Sequence[Any], names: Sequence[str]) -> dict[str, torch.Tensor]:
    """The tensors among a call's arguments, by names such as `x[1]`."""
    found = (pair for name, argument in zip(names, arguments) for pair in leaves(argument, name))
    return {name: leaf for name, leaf in found if isinstance(leaf, torch.Tensor)}


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """The tensors and numbers that a call returned, by names such as `output[1]`."""
    if isinstance(result, torch.Tensor):  # A timed call that waits for the GPU is charged for this function.
        return {"output": result}
    return {
        f"output{path}": leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf, device="cpu")
        for path, leaf in leaves(result)
        if isinstance(leaf, torch.Tensor | bool | int | float)
    }


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements in row-major order, as bytes."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


@contextmanager
def flag(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def same_bits(first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor]) -> bool:
    return first.keys() == second.keys() and all(not differing(first[name], second[name]) for name in first)


def differing(first: torch.Tensor, second: torch.Tensor) -> int:
    """How many elements differ. NaNs are all alike."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return max(first.numel(), second.numel(), 1)
    return 0 if torch.equal(first, second) else int(((first != second) & ((first == first) | (second == second))).sum())


def return_device_memory() -> None:
    """Hand large freed blocks back, because the judge, the runner and their neighbours share the GPU."""
    with suppress(RuntimeError):  # A poisoned context has nothing left to return.
        if torch.cuda.is_initialized() and (counts := torch.cuda.memory_stats_as_nested_dict()):
            idle = counts["reserved_bytes"]["all"]["current"] - counts["allocated_bytes"]["all"]["current"]
            if idle > max(2**28, torch.cuda.get_device_properties().total_memory // 128):
                torch.cuda.empty_cache()


def span(tensor: torch.Tensor) -> torch.Tensor:
    """The stretch of memory from a tensor's first element to its last."""
    length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    return tensor.as_strided((length,), (1,))


def spreadable(tensor: torch.Tensor) -> bool:
    """Whether a stride that fits 32 bits can put its last entry 2^31 elements from its first."""
    return tensor.layout == torch.strided and tensor.is_floating_point() and tensor.dim() > 1 and len(tensor) > 2


def seed_all(seed: int, device: str) -> None:
    torch.default_generator.manual_seed(seed)
    if device == "cuda":
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def call_like_a_gpu(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operation. On a CPU, 16-bit ones accumulate in fp32 and exist for every operation, as on a GPU."""
    floats = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
    if not floats or floats[0].dtype not in HALVES or func.is_view or func._schema.is_mutable:
        return func(*args, **kwargs)
    dtype = floats[0].dtype
    if any(tensor.dtype != dtype or not tensor.is_cpu for tensor in floats):
        return func(*args, **kwargs)
    if op_name(func) not in _ACCUMULATING:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "not implemented for" not in str(error):
                raise
    result = func(*map_tensors(lambda t: t.float() if t.dtype == dtype else t, args), **kwargs)
    return map_tensors(lambda t: t.to(dtype) if t.dtype == torch.float32 else t, result)
