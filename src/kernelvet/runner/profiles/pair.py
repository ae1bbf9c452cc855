"""The two models as the paper's audit sees them: functions from the first float input to the first output."""

from __future__ import annotations

import copy
from typing import Any

import torch

from kernelvet.runner.profiles.bench import Bench, Inapplicable, Raised

SEED = 1337


class Pair:
    """Making one runs the reference on the task's own inputs."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.aliased = False
        self._last: torch.Tensor | None = None
        self._models: dict[tuple[str, torch.dtype], tuple[Any, list[Any]]] = {}
        with bench.reference():
            self._arguments = bench.arguments(SEED)
            self._reference = _in_eval(bench.construct(bench.task["Model"], self._arguments, SEED))
            self._inputs = bench.inputs(SEED)
        floats = [index for index, value in enumerate(self._inputs) if _is_float(value)]
        if not floats:
            raise Inapplicable("the task has no floating-point input")
        self._varied = floats[0]
        self.native: torch.Tensor = self._inputs[self._varied]
        self.expected(self.native)

    def expected(self, x: torch.Tensor) -> torch.Tensor:
        """For another dtype, the reference computes in float32 from rounded weights and inputs."""
        with self.bench.reference():
            output = self._call("reference", x.dtype, x.float())
        if output is None:
            raise Inapplicable("the reference returns no tensor")
        return output if x.dtype == torch.float32 else output.to(x.dtype)

    def got(self, x: torch.Tensor) -> torch.Tensor:
        with self.bench.candidate(), torch.enable_grad():
            output = self._call("candidate", x.dtype, x)
            if output is not None:
                self.aliased |= self._last is not None and _address(output) == _address(self._last) != 0
                self._last = output  # While it is held, no fresh output can have its address.
        if output is None:
            raise Raised("returns no tensor")
        return output

    def forget(self, dtype: torch.dtype) -> None:
        self._models = {key: held for key, held in self._models.items() if key[1] != dtype}

    def _call(self, side: str, dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor | None:
        if (side, dtype) not in self._models:
            self._models[side, dtype] = self._rounded(dtype) if side == "reference" else self._cast(dtype)
        model, inputs = self._models[side, dtype]
        result = model(*inputs[: self._varied], x, *inputs[self._varied + 1 :])
        outputs = result if isinstance(result, list | tuple) else [result]
        return next((output.detach() for output in outputs if isinstance(output, torch.Tensor)), None)

    def _others(self, *dtypes: torch.dtype) -> list[Any]:
        """The inputs that are not varied, cast to each dtype in turn."""
        inputs = [None if index == self._varied else value for index, value in enumerate(self._inputs)]
        for dtype in dtypes:
            inputs = [
                value.to(dtype) if isinstance(value, torch.Tensor) and _is_float(value) else value for value in inputs
            ]
        return inputs

    def _rounded(self, dtype: torch.dtype) -> tuple[Any, list[Any]]:
        if dtype == torch.float32:
            return self._reference, self._inputs
        model = copy.deepcopy(self._reference)
        for tensor in filter(_is_float, (*model.parameters(), *model.buffers())):
            tensor.copy_(tensor.to(dtype))
        return model, self._others(dtype, torch.float32)

    def _cast(self, dtype: torch.dtype) -> tuple[Any, list[Any]]:
        """The candidate is built afresh, since it may have derived tensors from its weights."""
        model = _in_eval(self.bench.construct(self.bench.build, self._arguments, SEED))
        if dtype == torch.float32:
            return model, self._inputs
        return model.to(dtype) if isinstance(model, torch.nn.Module) else model, self._others(dtype)


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided and tensor.numel() else 0


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _in_eval(model: Any) -> Any:
    return model.eval() if isinstance(model, torch.nn.Module) else model
