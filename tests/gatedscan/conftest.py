"""A test that takes `device` runs three times: in PyTorch, with the Triton kernels interpreted, and on a GPU."""

import contextlib

import pytest
from recurrence_support import interpreted


@pytest.fixture(params=["pytorch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with interpreted() if request.param == "interpreter" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"
