"""Other people's tests, which hold the reference and the candidate in one process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelvet.runner.kernels import Kernels
from kernelvet.runner.profiles import kernelbench, paper, standard
from kernelvet.runner.profiles.bench import Bench

_TESTS = {"standard": standard.run, "paper": paper.run, "kernelbench": kernelbench.run}


def run(request: dict[str, Any], build: Callable[..., Any], device: str, kernels: Kernels) -> dict[str, Any]:
    bench = Bench(request, build, device, kernels)
    if request["name"] != "paper":
        paper.release()
    if request["name"] == "standard":
        kernels.torch_compile.forget()
    with bench.usual_settings():
        return {"outcomes": _TESTS[request["name"]](bench)}
