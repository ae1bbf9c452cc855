"""A test that takes `device` runs three times: in PyTorch, with the portable kernels interpreted, and on a GPU.

`native_support.with_native` adds the native backward, on a GPU and emulated.
"""

import contextlib

import pytest
from native_support import by_default, emulated, needs_gluon, skip_unless_native_serves
from recurrence_support import interpreted


@pytest.fixture(params=["pytorch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with contextlib.ExitStack() as stack:
        if request.param == "interpreter":
            stack.enter_context(interpreted())
        elif request.param == "emulated":
            stack.enter_context(emulated())
        elif request.param == "native":
            skip_unless_native_serves()
        stack.enter_context(by_default("native" if request.param in ("native", "emulated") else "portable"))
        yield "cuda" if request.param in ("cuda", "native") else "cpu"


@pytest.fixture(params=["portable", pytest.param("native", marks=needs_gluon)])
def either_backend(request):
    """For the tests that only a GPU runs."""
    if request.param == "native":
        skip_unless_native_serves()
    with by_default(request.param):
        yield
