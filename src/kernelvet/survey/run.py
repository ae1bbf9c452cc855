"""A survey of many files."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from kernelvet._version import __version__
from kernelvet.errors import UsageError
from kernelvet.survey.isolation import isolated
from kernelvet.survey.result import Result, Settings, Survey
from kernelvet.survey.study import study, warm_up


def begin(settings: Settings) -> Survey:
    """An empty survey on the device that `settings` comes to."""
    # Asking the driver whether there is a GPU would leave no fork able to use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gpu = settings.device != "cpu" and torch.cuda.is_available()
    if settings.device == "cuda" and not gpu:
        raise UsageError("device is cuda, but PyTorch sees no GPU; use cpu")
    warm_up()
    versions = {"kernelvet": __version__, "torch": str(torch.__version__)}
    return Survey(replace(settings, device="cuda" if gpu else "cpu"), versions)


def results(files: Mapping[str, bool], settings: Settings, progress: Callable[[str, str], None]) -> Iterator[Result]:
    for number, (path, named) in enumerate(files.items(), 1):
        progress(f"{number}/{len(files)}", path)
        yield isolated(path, functools.partial(study, path, named, settings), settings)
