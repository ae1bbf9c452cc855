"""The process's settings while the reference runs, and putting the caller's back."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterator

import numpy as np
import torch

from kernelvet.tensors import SPLIT_SUMS_IN_16_BITS, flag


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """The settings that the runner starts with."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # PyTorch refuses these once its newer precision settings are used.
            stack.enter_context(flag(torch.backends.cudnn, "allow_tf32", False))
            if torch.backends.cuda.matmul.allow_tf32:
                stack.enter_context(flag(torch.backends.cuda.matmul, "allow_tf32", False))
        stack.enter_context(flag(torch.backends.cudnn, "deterministic", True))
        for name in SPLIT_SUMS_IN_16_BITS:
            stack.enter_context(flag(torch.backends.cuda.matmul, name, False))
        yield


@contextlib.contextmanager
def undisturbed(device: str) -> Iterator[None]:
    """Leave the caller's random generators and threads as they were. One thread suits the many small tensors."""
    python_state, numpy_state, threads = random.getstate(), np.random.get_state(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        devices = [torch.cuda.current_device()] if device == "cuda" else []
        on_cpu = torch.device("cpu") if torch.get_default_device().type != "cpu" else contextlib.nullcontext()
        quiet = warnings.catch_warnings(action="ignore")
        with torch.random.fork_rng(devices), quiet, torch.inference_mode(False), on_cpu:
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_num_threads(threads)
