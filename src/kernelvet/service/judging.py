"""What a service's worker does with a request: one `kernelvet.check`."""

from __future__ import annotations

import inspect
from typing import Any

from kernelvet.audit.item import Settings
from kernelvet.audit.judging import Crowded, prepare_worker, watch_for_crowding
from kernelvet.audit.row import Row, error_row, identity
from kernelvet.checking import check
from kernelvet.errors import KernelvetError
from kernelvet.service.request import Request

__all__ = ["Crowded", "judge", "prepare_worker"]

_OPTIONS = inspect.signature(check).parameters.keys() - {"reference", "candidate", "entry", "device", "sandbox"}


def judge(request: Request, settings: Settings, earlier: Row | None = None, alone: bool = False) -> Row:
    options: dict[str, Any] = {
        "seed": settings.seed,
        "gates": settings.gates,
        "allow_torch": settings.allow_torch,
        "timeout": settings.timeout,
        "time_limit": settings.kernel_limit,
        **request.options,
    }
    texts = _reference(request) + "\n", request.candidate + "\n"  # A single line would be taken for a path.
    if refused := sorted(options.keys() - _OPTIONS):
        return error_row(request, f"a request cannot set {', '.join(refused)}")
    try:
        report = check(*texts, entry=request.entry, device=settings.device, sandbox=settings.sandbox, **options)
        row = identity(request) | report.to_dict()
    except KernelvetError as error:
        row = error_row(request, str(error)) | {"refused": True}
    return watch_for_crowding(row, settings, alone)


def _reference(request: Request) -> str:
    if request.reference_entry == "Model":
        return request.reference
    from kernelvet.audit.sources.wrapping import as_model  # Its package imports pyarrow, which few workers need.

    return as_model(request.reference, request.reference_entry)
