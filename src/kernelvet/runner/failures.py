"""Telling what an exception from the candidate's code means."""

from __future__ import annotations

import errno
import os
import re
import traceback
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from kernelvet.calling import NoBackward
from kernelvet.errors import one_line
from kernelvet.runner import endings
from kernelvet.runner.signals import CannotJudge, DeviceFault, TooSlow
from kernelvet.task.formats.harness import UNPACKED
from kernelvet.task.formats.packing import PACKED

_OUT_OF_MEMORY = re.compile(r"out of memory|STATUS_ALLOC_FAILED|ALLOCATION_FAILED|can't allocate memory")
_DRIVER = re.compile(
    r"CUDA error|Triton Error \[CUDA\]|CUDA driver error|illegal memory access|invalid configuration argument"
    r"|misaligned address|too many resources requested|unspecified launch failure|device-side assert"
)
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|from the 'CPU' backend|libcuda\.so|CUDA_HOME"
    r"|not implemented (?:for|on) CPU",
    re.IGNORECASE,
)
_BROKEN_TOOLCHAIN = re.compile(
    r"unsupported (?:GNU|clang) version|Unsupported gpu architecture|No space left on device|Killed signal"
    r"|(?:Python|cuda_runtime|cuda_runtime_api|cublas_v2|cusparse|cusolverDn|cudnn)\.h: No such file"
)
_COMPILER_ERROR = re.compile(r"(?:error|undefined symbol)\b ?(?:#\S+)?:.*")


def classify(error: BaseException, on_gpu: bool, filename: str) -> dict[str, Any]:
    """The status and message of the reply."""
    text = str(error)
    if isinstance(error, NoBackward):
        return {"status": "inapplicable"}
    if isinstance(error, CannotJudge):
        return {"status": "unjudged", "message": text, "too_slow": isinstance(error, TooSlow)}
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return {"status": "crashed", "message": f"tries to exit its process ({one_line(error)})", "exited": True}
    if isinstance(error, torch.OutOfMemoryError) or (on_gpu and _OUT_OF_MEMORY.search(text)):
        return {"status": "unjudged", "message": endings.OUT_OF_MEMORY}
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        return {"status": "crashed", "message": "asks for more memory than the host has"}
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        return {"status": "unjudged", "message": f"the candidate imports {error.name}, which is not installed"}
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES) and error.filename:
        reach = f"the candidate may not use {error.filename} ({error.strerror})"
        return {"status": "unjudged", "message": f"{reach}; if you trust it, try --no-sandbox"}
    if not on_gpu and _NO_GPU.search(text):
        return {"status": "unjudged", "message": f"the candidate needs a GPU ({one_line(error, 120)})"}
    if "building extension" in text and (match := _BROKEN_TOOLCHAIN.search(text)):
        return {"status": "unjudged", "message": f"this machine cannot build extensions: {match[0]}"}
    message = _without_scratch(_summary(error), filename) + _line(error, filename)
    if isinstance(error, DeviceFault) or (_DRIVER.search(text) and "building extension" not in text):
        return {"status": "crashed", "message": f"{endings.DRIVER_ERROR}: {message}"}
    return {"status": "raised", "message": message, "oversized": isinstance(error, OutOfResources)}


def _summary(error: BaseException) -> str:
    """Compilers bury the cause under source listings and build logs."""
    if isinstance(error, CompilationError):
        while isinstance(error.__cause__, Exception) and not getattr(error, "error_message", None):
            error = error.__cause__
        cause = getattr(error, "error_message", None) or one_line(error)
        return f"{endings.UNCOMPILED}: {str(cause).strip().splitlines()[0][:300]}"
    if "building extension" in str(error) and (match := _COMPILER_ERROR.search(str(error))):
        return f"the extension does not compile: {match[0][:300]}"
    return one_line(error)


def _without_scratch(text: str, filename: str) -> str:
    """The folder that holds the candidate's file and its builds is gone by the time anyone reads this."""
    folder = os.path.dirname(filename)
    return re.sub(rf"{re.escape(folder)}/(?:[^\s/\"']+/)*", "", text) if folder else text


def _line(error: BaseException, filename: str) -> str:
    stack = traceback.extract_tb(error.__traceback__)
    if unpacked := [frame for frame in stack if f"/{UNPACKED}" in frame.filename]:
        return f" (line {unpacked[-1].lineno} of {unpacked[-1].filename.partition(UNPACKED)[2].partition('/')[2]})"
    frames = [frame for frame in stack if frame.filename == filename]
    if not frames or any(PACKED in frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)):
        return ""
    return f" (line {frames[-1].lineno})" if str(error) else f" (line {frames[-1].lineno}: {frames[-1].line})"
