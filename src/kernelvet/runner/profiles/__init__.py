"""Other people's tests, which hold the reference and the candidate in one process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelvet.runner.kernels import Kernels


def run(request: dict[str, Any], build: Callable[..., Any], device: str, kernels: Kernels) -> dict[str, Any]:
    return {"outcomes": []}
