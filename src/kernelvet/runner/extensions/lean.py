"""`load_inline` against cut-down headers, and the ordinary way whenever that does not work."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from kernelvet.runner.extensions import headers, scope


def lean_first(load_inline: Callable[..., Any]) -> Callable[..., Any]:
    """Every error that the caller sees is the ordinary build's."""
    signature = inspect.signature(load_inline)

    @functools.wraps(load_inline)
    def load(*args: Any, **kwargs: Any) -> Any:
        versions = cpp_extension.JIT_EXTENSION_VERSIONER.entries
        before = dict(versions)
        with contextlib.suppress(Exception):
            given = signature.bind(*args, **kwargs).arguments
            chosen = {name: value for name, value in given.items() if value != signature.parameters[name].default}
            chosen.pop("verbose", None)
            if scope.fits(chosen) and (library := _load(load_inline, copy.deepcopy(chosen))):
                return library
        # Had the attempt counted, PyTorch would now name the extension NAME_v1.
        versions.clear()
        versions.update(before)
        return load_inline(*args, **kwargs)

    return load


def _load(load_inline: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A folder without the mark is left from an attempt that failed or was killed, and is not tried again."""
    digest = hashlib.sha256(repr(sorted(arguments.items())).encode()).hexdigest()[:16]
    folder = Path(cpp_extension._get_build_directory(arguments["name"], verbose=False), f"lean-{digest}")
    include, mark = folder / "include", folder / "loaded"
    if mark.exists():
        mark.unlink()
    elif folder.exists():
        return None
    else:
        folder.mkdir()
        headers.write(include, Path(torch.__file__).parent / "include", "\n".join(scope.sources(arguments)))
    library = load_inline(**{**arguments, "build_directory": str(folder), "extra_include_paths": [str(include)]})
    mark.touch()
    return library
