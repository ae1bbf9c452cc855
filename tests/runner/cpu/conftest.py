"""A test that takes `device` runs twice, in the interpreter and on a GPU, so that hardware vouches for its values."""

import contextlib

import pytest
import torch
import triton

from kernelvet.runner import cpu


def forget_kernels(module):
    for value in vars(module).values():
        if isinstance(value, triton.JITFunction):
            value.device_caches.clear()


@pytest.fixture
def interpreter(request):
    state = cpu.install(90, 232448, contextlib.nullcontext)
    yield state
    state.uninstall()
    forget_kernels(request.module)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    yield request.param
    forget_kernels(request.module)
