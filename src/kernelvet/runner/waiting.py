"""Waiting for the GPU as seldom as is safe.

Processes take turns on a GPU, so on a shared one each wait lasts until the neighbours have had theirs: milliseconds.
A candidate that keeps to one stream needs no wait between our work and its own, since the stream orders them.
"""

from __future__ import annotations

import ast
import ctypes
import re
from dataclasses import dataclass

import torch

_PLAIN_IMPORTS = {"torch", "triton", "numpy", "math", "os", "typing", "functools", "collections", "__future__"}
_OTHER_STREAMS = re.compile(r"stream|graph|compile|extension|library|^ops$|inductor|dynamo|import|^exec$", re.I)


@dataclass
class _Streams:
    one: bool = False  # the candidate is taken to keep to the caller's stream
    callers: int = 0
    left: bool = False  # it did not, so the judge starts again without that assumption


STREAMS = _Streams()


def keeps_to_one_stream(code: str) -> bool:
    """A guess from the text, which `look` checks."""
    names, imports = set(), set()
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    for node in nodes:
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imports |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Name | ast.Attribute):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
    names |= {part for name in imports for part in name.split(".")}
    plain = {name.partition(".")[0] for name in imports} <= _PLAIN_IMPORTS
    return plain and not any(map(_OTHER_STREAMS.search, names))


def look() -> None:
    """Call at each launch and each operation of the candidate's."""
    if STREAMS.one:
        STREAMS.left |= torch._C._cuda_getCurrentRawStream(0) != STREAMS.callers


def hand_over() -> None:
    """Our work on the device must be done before the candidate touches it from another stream."""
    if not STREAMS.one:
        torch.cuda.current_stream().synchronize()


def finish_launches(device: str) -> None:
    """A failed launch in an extension is reported by the next launch, so make one."""
    if device == "cuda":
        if not STREAMS.one:
            torch.ones(1, device="cuda")
        torch.cuda.synchronize()


def all_true(flags: list[torch.Tensor]) -> bool:
    return not flags or bool(torch.stack(flags).all())


def pause(seconds: float) -> None:
    """Hold the current stream up with a sleep on the host. A kernel that spins would hold up the neighbours too."""
    sleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, sleep, ctypes.c_void_p(int(seconds * 1e6))):
        torch.cuda._sleep(int(seconds * 2e9))
