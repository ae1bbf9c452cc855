"""The candidate as the judge holds it: text or bytes for the runner, never loaded here."""

from __future__ import annotations

import importlib.machinery
import io
import linecache
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from kernelvet.errors import UsageError, one_line
from kernelvet.source import Source


@dataclass(frozen=True)
class Candidate:
    name: str
    source: Source | None = None
    entry: str = "ModelNew"
    pickled: bytes | None = None
    prebuilt: bool = False  # a module whose constructor has already run
    withheld: tuple[str, ...] = ()  # the real paths of files that it may not read

    def unusable(self) -> str | None:
        """Why the source cannot build, where that shows without running it."""
        if self.source is None:
            return None
        if not self.source.code.strip():
            return f"{self.name} is empty"
        if error := self.source.syntax_error():
            return error
        if self.source.defines(self.entry) or self.source.defines("*"):
            return None
        hint = "; pass --entry Model to check its Model" if self.source.defines("Model") else ""
        return f"{self.name} defines no {self.entry}{hint}"


def from_callable(candidate: Callable[..., Any]) -> Candidate:
    name = getattr(candidate, "__name__", type(candidate).__name__)
    module = sys.modules.get(getattr(candidate, "__module__", None) or "")
    by_value = module is not None and not _importable(module)
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickler.dump(candidate)
    except Exception as error:
        raise UsageError(
            f"the candidate {name} cannot be sent to the runner process ({one_line(error)}); "
            "define it at the top level of an importable module"
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    prebuilt = isinstance(candidate, torch.nn.Module)
    return Candidate(name, pickled=buffer.getvalue(), prebuilt=prebuilt)


def _importable(module: types.ModuleType) -> bool:
    """Whether a fresh interpreter with this `sys.path` would find the module under its name."""
    top = module.__name__.partition(".")[0]
    if top in sys.builtin_module_names:
        return True
    return top != "__main__" and importlib.machinery.PathFinder.find_spec(top) is not None


class _Pickler(cloudpickle.Pickler):
    """Triton kernels hold locks and compiled code, so they travel as their function and are wrapped again."""

    def reducer_override(self, value: Any) -> Any:
        jit = sys.modules.get("triton.runtime.jit")
        if jit is None or not isinstance(value, jit.JITFunction):
            return super().reducer_override(value)
        filename = value.fn.__code__.co_filename
        options = {
            name: getattr(value, name)
            for name in ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
        }
        return _rewrap, (type(value), value.fn, options, filename, linecache.getlines(filename))


def _rewrap(kind: type, function: Any, options: dict[str, Any], filename: str, lines: list[str]) -> Any:
    """Triton reads a kernel's source. Pickling forgets its file, and in a notebook there never was one."""
    function.__code__ = function.__code__.replace(co_filename=filename)
    linecache.cache[filename] = (len(lines), None, lines, filename)
    return kind(function, **options)
