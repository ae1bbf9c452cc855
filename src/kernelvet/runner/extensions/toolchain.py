"""Telling whether this machine can build an extension at all."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension


def cannot_build(args: Any, kwargs: dict[str, Any], on_gpu: bool) -> str | None:
    """Why not, given the arguments of `load` or `load_inline`."""
    sources = kwargs.get("sources", args[1] if len(args) > 1 else [])
    files = [sources] if isinstance(sources, str) else sources
    cuda = kwargs.get("with_cuda") or kwargs.get("cuda_sources") or (len(args) > 2 and args[2])
    if cuda or any(str(file).endswith((".cu", ".cuh")) for file in files):
        if not on_gpu:
            return "the candidate is written in CUDA, which needs a GPU"
        if not (cpp_extension.CUDA_HOME and Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists()):
            return "the candidate is written in CUDA, and nvcc was not found: set CUDA_HOME"
    for tool in ("ninja", cpp_extension.get_cxx_compiler().split()[0]):
        if not shutil.which(tool):
            return f"the candidate is a C++ extension, and {tool} was not found"
    return None
