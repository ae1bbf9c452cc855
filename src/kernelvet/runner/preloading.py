"""Importing the runner's code without starting CUDA."""

from __future__ import annotations

from types import ModuleType


def load_worker() -> ModuleType:
    """Do the slow work that every runner would repeat.

    Asking whether there is a GPU starts the driver, after which no fork can use CUDA, and `cpp_extension` asks when
    it is imported.
    """
    import torch

    asking, torch.cuda.is_available = torch.cuda.is_available, lambda: True
    try:
        from kernelvet.runner import cpu, worker

        cpu.preload()
    finally:
        torch.cuda.is_available = asking
    return worker
