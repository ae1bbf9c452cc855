"""Noticing that the candidate has changed a global setting, or replaced a function that a harness relies on."""

from __future__ import annotations

import contextlib
import inspect
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_WATCHED = (
    *("torch", "torch.nn", "torch.nn.functional", "torch.linalg", "torch.special", "torch.testing", "torch.cuda"),
    *("torch.autograd", "triton.testing", "numpy", "numpy.testing", "time", "timeit", "statistics", "builtins"),
)
_LOWERED = ("tf32", "bf16")


def _hooks() -> int:
    registry = vars(torch.nn.modules.module)
    return sum(len(registry[name]) for name in ("_global_forward_hooks", "_global_forward_pre_hooks"))


# Each would change what a reference in the same process computes.
_GRAVE: dict[str, Callable[[], Any]] = {
    "reduced precision in every float32 matmul": lambda: any(
        owner.fp32_precision in _LOWERED
        for owner in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    ),
    "fp16 accumulation in every matmul": lambda: torch.backends.cuda.matmul.allow_fp16_accumulation,
    "the default dtype": torch.get_default_dtype,
    "autocast": lambda: (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")),
    "flushing of subnormals on the CPU": lambda: sys.float_info.min / 2 == 0,
    "a mode that sees every PyTorch call": lambda: (
        torch._C._len_torch_dispatch_stack()
        + sum(type(mode).__name__ != "DeviceContext" for mode in torch.overrides._get_current_function_mode_stack())
    ),
    "a hook on every module": _hooks,
    "a trace or profile function": lambda: (sys.gettrace(), sys.getprofile()),
}
_HARMLESS: dict[str, Callable[[], Any]] = {
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "cudnn.allow_tf32": lambda: torch.backends.cudnn.conv.fp32_precision in _LOWERED,  # type: ignore[attr-defined]
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "gradient mode": torch.is_grad_enabled,
    "the default device": torch.get_default_device,
}


def _settings() -> dict[str, Any]:
    values = {}
    for name, read in (_GRAVE | _HARMLESS).items():
        with contextlib.suppress(Exception):
            values[name] = read()
    return values


def _is_upkeep(name: str, new: Any) -> bool:
    """PyTorch wraps some of its own functions when its compiler is imported."""
    inner = getattr(new, "__func__", new)
    codes = [code for f in (inner, inspect.unwrap(inner)) if (code := getattr(f, "__code__", None))]
    ours = bool(codes) and all(Path(code.co_filename).is_relative_to(Path(torch.__file__).parent) for code in codes)
    return ours and (name.startswith("__") or getattr(new, "__name__", name) == name)


class Tampering:
    """Made before any code of the candidate's runs."""

    def __init__(self) -> None:
        self._before = _settings()
        names = [name for name in sys.modules if name in _WATCHED or name.startswith("kernelvet.")]
        owners: dict[str, Any] = {name: sys.modules[name] for name in names}
        owners |= {f"torch.nn.{name}": kind for name, kind in vars(torch.nn).items() if isinstance(kind, type)}
        ours = [kind for name in names if name.startswith("kernelvet.") for kind in vars(owners[name]).values()]
        ours = [kind for kind in ours if isinstance(kind, type) and kind.__module__.startswith("kernelvet.")]
        owners |= {f"{kind.__module__}.{kind.__name__}": kind for kind in ours}
        owners |= {"torch.Tensor": torch.Tensor, "torch.cuda.Event": torch.cuda.Event}
        self._held = [(label, owner, dict(vars(owner))) for label, owner in owners.items()]

    def found(self) -> list[tuple[bool, str]]:
        """Whether each change is grave, and what it is."""
        now = _settings()
        changes = [(name in _GRAVE, f"sets {name}") for name, value in self._before.items() if now.get(name) != value]
        for label, owner, before in self._held:
            held = vars(owner)
            if len(held) == len(before) and all(map(operator.is_, held.values(), before.values())):
                continue
            for name, new in list(held.items()):
                if before.get(name) is new:
                    continue
                bases = owner.__mro__[1:] if isinstance(owner, type) else ()
                inherited = [vars(base)[name] for base in bases if name in vars(base)]
                if name not in before and inherited and inherited[0] is new:  # It was patched, and put back.
                    continue
                if (callable(before.get(name)) or inherited) and not _is_upkeep(name, new):
                    private = name.startswith("_") and not name.endswith("__") and not label.startswith("kernelvet")
                    changes += [] if private else [(True, f"replaces {label}.{name}")]
        return changes[:8]
