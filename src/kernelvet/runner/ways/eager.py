"""Calling a model with `torch.compile` turned off, so that each of its own launches is seen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelvet.runner.ways.ordinary import Message, Way


class Eager(Way):
    def run(self, build: Callable[[], Any]) -> Message:
        model = build()  # It may be the first to use torch.compile.
        with self.kernels.torch_compile.eagerly():
            return super().run(lambda: model)
