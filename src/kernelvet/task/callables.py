"""A task made of a Python function or module, and example inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelvet.construction import fresh_copy
from kernelvet.errors import UnusableReference, one_line
from kernelvet.task.draws import Resizer, dimension_knob, drawing
from kernelvet.task.kernelbench import argument_names
from kernelvet.task.task import Draw, Edit, Sizes, Task, Variant, cuda_as
from kernelvet.tensors import map_tensors, tensors_in


class CallableTask(Task):
    """Dimensions of equal size vary together. Example tensors are taken to have no structure; a function keeps it."""

    def __init__(self, reference: Callable[..., Any], inputs: Sequence[Any] | Callable[[], Any]) -> None:
        self.reference = reference
        self.name = getattr(reference, "__name__", type(reference).__name__)
        self.argument_names = argument_names(getattr(reference, "forward", reference))
        self.get_inputs = inputs if callable(inputs) else None
        try:
            with cuda_as("cpu"):
                examples = inputs() if callable(inputs) else list(inputs)
        except Exception as error:
            raise UnusableReference(f"the inputs function raised {one_line(error)}") from None
        self.examples = map_tensors(lambda tensor: tensor.detach().cpu(), examples)
        sizes = [size for tensor in tensors_in(self.examples) for size in tensor.shape if size > 1]
        self.knobs = {dimension_knob(size): size for size in sizes}

    def size_names(self) -> dict[str, str]:
        return {
            f"{self.argument_name(index)}.shape[{axis}]": dimension_knob(size)
            for index, example in enumerate(
                self.examples if isinstance(self.examples, list | tuple) else [self.examples]
            )
            if isinstance(example, torch.Tensor)
            for axis, size in [*enumerate(example.shape), *enumerate(example.shape, -example.dim())]
            if size > 1
        }

    def variant(self, sizes: Sizes) -> Variant:
        if self.get_inputs:
            return Variant(self._fresh, drawing(self.get_inputs, sizes))
        return Variant(self._fresh, lambda edit, sample: self._resampled(sizes, edit, sample))

    def _fresh(self) -> Any:
        return fresh_copy(self.reference) if isinstance(self.reference, torch.nn.Module) else self.reference

    def _resampled(self, sizes: Sizes, edit: Edit, sample: int) -> list[Any]:
        resize = Resizer(sizes)
        count = 0

        def like(example: torch.Tensor) -> torch.Tensor:
            nonlocal count
            shape = resize(example.shape)
            same_shape = shape == list(example.shape)
            if torch.get_default_device().type == "meta" or not example.numel():
                return torch.empty(shape, dtype=example.dtype)
            if not example.is_floating_point():
                return example.clone() if same_shape else self._tiled(example, shape, dict(sizes))
            if same_shape and not sample:
                tensor = example.clone()
            else:
                tensor = example.reshape(-1)[torch.randint(example.numel(), shape)]
            edit(Draw(count), tensor)
            count += 1
            return tensor

        return list(map_tensors(like, self.examples))

    def _tiled(self, example: torch.Tensor, shape: list[int], sizes: dict[str, int]) -> torch.Tensor:
        """Integers may be indices, so they keep their order and stay below the dimension that they fit."""
        tiled = example.reshape(-1)[torch.arange(torch.Size(shape).numel()) % example.numel()].reshape(shape)
        if example.dtype == torch.bool or example.is_complex():
            return tiled
        bound = min((size for size in self.knobs.values() if size > int(example.max())), default=0)
        limit = sizes.get(dimension_knob(bound), bound)
        return torch.where(tiled >= limit, tiled % limit, tiled) if 0 < limit < bound else tiled
