"""What the tests share: the task, PyTorch's usual settings, and telling whose fault an exception is."""

from __future__ import annotations

import ast
import functools
import math
import sys
import time
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from kernelvet.errors import one_line
from kernelvet.runner import endings
from kernelvet.runner.failures import classify
from kernelvet.runner.kernels import Kernels
from kernelvet.runner.settings import pytorch_defaults
from kernelvet.runner.signals import CannotJudge, TooSlow
from kernelvet.runner.waiting import finish_launches
from kernelvet.task.kernelbench import constructor_arguments
from kernelvet.tensors import Watcher, map_tensors, seed_all

# A part, its end ("pass", "fail", "skipped", or "broken" for a failure that no tolerance would excuse), and why.
Outcome = tuple[str, str, str]

_LARGEST_ON_CPU = 2**24


class Inapplicable(Exception):
    """The reference raised."""


class Raised(Exception):
    """The candidate raised, and the device is still usable."""


class _Bounded(Watcher):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument, value in zip(func._schema.arguments, args):
            if argument.name == "size" and isinstance(value, list) and math.prod(value) > _LARGEST_ON_CPU:
                raise TooSlow(f"too large for a CPU: the task has a tensor of over {_LARGEST_ON_CPU:,} elements")
        return func(*args, **(kwargs or {}))


@functools.lru_cache(maxsize=1)
def _load(code: str) -> dict[str, Any]:
    module = sys.modules["kernelvet_reference"] = types.ModuleType("kernelvet_reference")
    module.__file__ = "reference.py"
    exec(compile(code, module.__file__, "exec", dont_inherit=True), vars(module))
    return vars(module)


class Bench:
    def __init__(self, request: dict[str, Any], build: Callable[..., Any], device: str, kernels: Kernels) -> None:
        self.request, self.build, self.device, self.kernels = request, build, device, kernels
        self.module = sys.modules["kernelvet_candidate"]
        assert self.module.__spec__ and self.module.__spec__.origin
        self.file = self.module.__spec__.origin
        self.code = Path(self.file).read_bytes().decode("utf-8-sig")
        self._reference_seconds = 0.0

    @contextmanager
    def usual_settings(self) -> Iterator[None]:
        """PyTorch's defaults in the place of the runner's, and over them what the candidate sets on import."""
        with pytorch_defaults():
            for statement in _settings_made(self.code):
                with suppress(Exception):
                    exec(statement, vars(self.module))
            yield

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Around the task's code, whose time and faults are not the candidate's."""
        started = time.process_time()
        try:
            with self.kernels.compiling(), torch.no_grad():
                yield
                finish_launches(self.device)
        except Exception as error:
            if not self._usable():
                self.kernels.gave_up = endings.REFERENCE_FAULT
                raise CannotJudge(endings.REFERENCE_FAULT) from None
            if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
                raise CannotJudge("the reference needs more memory than the host has") from None
            self.describe(error)
            raise Inapplicable(f"the reference raises {one_line(error, 200)}") from None
        self._reference_seconds += time.process_time() - started
        if self.device == "cpu" and self._reference_seconds > self.request["budget"] / 1e9:
            raise TooSlow("too large for a CPU: the reference is too slow")

    @contextmanager
    def candidate(self) -> Iterator[None]:
        try:
            yield
            finish_launches(self.device)
        except Exception as error:
            if not self._usable():
                raise
            raise Raised(self.describe(error)) from error

    def describe(self, error: BaseException) -> str:
        """Raises CannotJudge if the machine is to blame."""
        reply = classify(error, self.device == "cuda", self.file)
        if reply["status"] == "unjudged":
            raise CannotJudge(reply["message"]) from None
        return str(reply.get("message", ""))

    def _usable(self) -> bool:
        for _ in range(2):  # A launch that was merely refused is reported once.
            try:
                finish_launches(self.device)
                return True
            except RuntimeError as error:
                if "out of memory" in str(error):
                    return True
        return False

    @property
    def task(self) -> dict[str, Any]:
        return _load(self.request["reference"])

    def arguments(self, seed: int) -> tuple[list[Any], dict[str, Any]]:
        """The constructor's."""
        seed_all(seed, self.device)
        return constructor_arguments(self.task.get("get_init_inputs", list)())

    def construct(self, build: Callable[..., Any], arguments: tuple[list[Any], dict[str, Any]], seed: int) -> Any:
        seed_all(seed, self.device)
        with _Bounded() if self.device == "cpu" and build is not self.build else nullcontext():
            model = build(*arguments[0], **arguments[1])
        return model.to(self.device) if isinstance(model, torch.nn.Module) else model

    def inputs(self, seed: int) -> list[Any]:
        """The task's own, drawn on the device if its function allows."""
        draw = self.task["get_inputs"]
        seed_all(seed, self.device)
        try:
            with _Bounded() if self.device == "cpu" else torch.device(self.device):
                drawn = draw()
        except (RuntimeError, TypeError) as error:
            self.describe(error)
            drawn = draw()
        return list(self.placed([drawn] if isinstance(drawn, torch.Tensor) else drawn))

    def placed(self, value: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self.device), value)


@functools.lru_cache(maxsize=1)
def _settings_made(code: str) -> list[str]:
    assignments = (node for node in ast.parse(code if "cudnn" in code else "").body if isinstance(node, ast.Assign))
    return [text for text in map(ast.unparse, assignments) if text.startswith(("torch.backends.", "cudnn."))]


def pieces(first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Two tensors of one shape in matching flat parts, so that comparing them takes little memory."""
    if first.numel():
        yield from zip(*(tensor.detach().to_dense().reshape(-1).split(2**25) for tensor in (first, second)))
