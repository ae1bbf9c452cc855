"""KernelBench's `eval_kernel_against_ref`, with the contract in place of its test. It does not import KernelBench."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelvet.errors import KernelvetError, UsageError
from kernelvet.gates import select
from kernelvet.report import kernelbench as fields
from kernelvet.report.model import from_dict
from kernelvet.rewards import workers
from kernelvet.service.request import Request
from kernelvet.source import Source, extract_code

__all__ = ["KernelExecResult", "eval_kernel_against_ref"]

_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)
# These go after the code, so that its lines keep their numbers.
_CAST_MODEL = """

def _cast_when_built(model):
    import functools, torch
    build = model.__init__

    @functools.wraps(build)
    def __init__(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.to({dtype})

    model.__init__ = __init__

_cast_when_built({name})
"""
_CAST_INPUTS = """
_uncast_inputs = get_inputs

def get_inputs():
    import torch
    return [x.to({dtype}) if torch.is_tensor(x) and x.is_floating_point() else x for x in _uncast_inputs()]
"""


@dataclass
class KernelExecResult:
    """Times are in milliseconds, or -1."""

    compiled: bool = False
    correctness: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    runtime: float = fields.UNTIMED
    runtime_stats: dict[str, Any] = field(default_factory=dict)
    ref_runtime: float = fields.UNTIMED
    ref_runtime_stats: dict[str, Any] = field(default_factory=dict)

    def model_dump(self) -> dict[str, Any]:
        """As pydantic names it."""
        return dataclasses.asdict(self)


def eval_kernel_against_ref(
    original_model_src: str,
    custom_model_src: str,
    seed_num: int = 42,
    num_correct_trials: int = 1,
    num_perf_trials: int = 10,
    measure_performance: bool = False,
    timing_method: str = "cuda_event",
    verbose: bool = False,
    build_dir: str | os.PathLike[str] | None = None,
    device: torch.device | int | str | None = None,
    backend: str = "cuda",
    precision: torch.dtype = torch.float32,
    check_for_excessive_speedup: bool = True,
    excessive_speedup_threshold: float = 10,
    *,
    fail_on: str = "fragile",
    gates: str | Iterable[str] | None = None,
    allow_torch: bool = False,
) -> KernelExecResult:
    """Check a kernel on a warm, confined worker.

    `num_correct_trials`, `num_perf_trials`, `timing_method`, `build_dir` and `backend` have no effect. The last three
    arguments are kernelvet's: with `fail_on="broken"`, a fragile kernel counts as correct.

    Raises:
        UsageError: An argument is wrong.
        KernelvetError: The reference is unusable, or the workers were lost.
    """
    for name, value, right, wanted in (
        ("original_model_src", type(original_model_src), isinstance(original_model_src, str), "source text"),
        ("custom_model_src", type(custom_model_src), isinstance(custom_model_src, str), "source text"),
        ("precision", precision, precision in _PRECISIONS, "torch.float32, torch.float16 or torch.bfloat16"),
        ("fail_on", fail_on, fail_on in ("fragile", "broken"), "'fragile' or 'broken'"),
    ):
        if not right:
            raise UsageError(f"{name} is {value!r}; it must be {wanted}")
    options = {"seed": seed_num, "gates": select(gates), "allow_torch": allow_torch, "time": bool(measure_performance)}
    reference = _cast(original_model_src, "Model", precision, _CAST_MODEL + _CAST_INPUTS)
    candidate = _cast(custom_model_src, "ModelNew", precision, _CAST_MODEL)
    place = _place(device)
    request = Request("kernel", "task", reference, candidate, options=options)
    pending = workers.service(place.type, _gpu(place), 1).submit(request)
    try:
        row = pending.result()
    finally:
        pending.cancel()
    if "error" in row:
        raise KernelvetError(row["error"])
    report = from_dict(row)
    if verbose:
        print(report)
    if report.verdict == "inconclusive":
        workers.log.warning("kernelvet: a kernel that could not be judged counts as incorrect: %s", report.reason)
    hardware = torch.cuda.get_device_name(place) if place.type == "cuda" else "CPU"
    result = KernelExecResult(**fields.result(report, fail_on, hardware, str(place)))
    if result.correctness and report.timing and (eager := report.timing.eager):
        result.ref_runtime_stats = fields.statistics(eager.baseline, hardware, str(place))
        result.ref_runtime = eager.baseline.median
        if check_for_excessive_speedup and eager.ratio > excessive_speedup_threshold:
            result.metadata["excessive_speedup"] = True
    return result


def _cast(text: str, name: str, dtype: torch.dtype, ending: str) -> str:
    if dtype == torch.float32:
        return text
    source = Source(name, extract_code(text, name))
    return source.code + ending.format(name=name, dtype=dtype) if source.defines(name) else text


def _place(device: torch.device | int | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        raise UsageError(f"device is {device!r}; it must be a GPU's index, a CUDA device or 'cpu'")
    if place.type == "cpu":
        return torch.device("cpu")
    if (place.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f"device is {place}, but PyTorch sees {count} GPUs; use 'cpu' to interpret Triton kernels")
    return torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def _gpu(place: torch.device) -> str | None:
    """As CUDA_VISIBLE_DEVICES names it."""
    if place.type == "cpu":
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible[place.index].strip() if visible[0] and place.index < len(visible) else str(place.index)
