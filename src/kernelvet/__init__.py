"""Holds GPU kernels to a contract and shows the input that breaks them.

The names in `__all__` are public, here and in `testing`, `rewards`, `recurrence`, `ptx` and the modules of
`adapters`. The rest is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kernelvet._version import __version__
from kernelvet.contract import Contract
from kernelvet.errors import KernelvetError, UnusableReference, UsageError
from kernelvet.report.model import Finding, GateResult, Report

if TYPE_CHECKING:
    from kernelvet.checking import check

__all__ = [
    "Contract",
    "Finding",
    "GateResult",
    "KernelvetError",
    "Report",
    "UnusableReference",
    "UsageError",
    "__version__",
    "check",
]


def __getattr__(name: str) -> Any:
    """These need torch, which takes seconds to import; `kernelvet --help` should not."""
    if name == "check":
        from kernelvet.checking import check

        return check
    if name == "recurrence":
        return importlib.import_module("kernelvet.recurrence")
    raise AttributeError(f"module 'kernelvet' has no attribute {name!r}")
