"""Starting CUDA cheaply. The driver serves one process at a time, so every check on a machine waits for this."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any
from unittest import mock

import torch

_SLEEP_WHILE_WAITING, _WAIT_AS_USUAL = 4, 0  # CU_CTX_SCHED_BLOCKING_SYNC and CU_CTX_SCHED_AUTO
_QUEUES = ("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS")
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


def start(one_stream: bool) -> None:
    """Each queue to the GPU is slow to set up, and only streams that run side by side need more than one."""
    with mock.patch.dict(os.environ, dict.fromkeys(_QUEUES if one_stream else (), "1")):
        _set_flags(_SLEEP_WHILE_WAITING)
        torch.cuda._cached_device_count = torch._C._cuda_getDeviceCount()  # Else PyTorch starts NVML to count them.
        torch.zeros(1, device="cuda")


def wait_as_usual() -> None:
    """A thread that sleeps spares its neighbours a core, but wakes late, and a timed call would be charged for that."""
    _set_flags(_WAIT_AS_USUAL)


def _set_flags(flags: int) -> None:
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(device), 0):
        driver.cuDevicePrimaryCtxSetFlags_v2(device, flags)


@functools.cache
def side_stream() -> Any:
    """PyTorch would create a pool of over a hundred."""
    handle = ctypes.c_void_p()
    if ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        return torch.cuda.Stream()
    return torch.cuda.ExternalStream(handle.value)
