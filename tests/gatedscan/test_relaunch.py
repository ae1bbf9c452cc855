"""`portable.builds` starts the build that Triton would have chosen. A stand-in driver notes what it is handed."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget

from gatedscan.portable import builds

CPU = torch.device("cpu")


@triton.jit
def fill(x, count, VALUE: tl.constexpr):
    if x is not None:
        tl.store(x + count, VALUE)


@pytest.fixture(scope="module")
def launches():
    seen = []

    def launcher(source, metadata):
        return lambda programs, *rest: seen.append((metadata.hash, programs, *rest[-3:]))

    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 1, 0, 1024), get_device_properties=lambda _: {"max_shared_mem": 2**16}
    )
    driver = SimpleNamespace(
        launcher_cls=launcher,
        utils=utils,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver), mock.patch.object(builds, "_built", {}):
        yield seen


tensors = st.builds(
    lambda dtype, start: torch.zeros(40, dtype=dtype)[start:],
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([0, 1, 8, 32]),
)


@given(st.none() | tensors, st.sampled_from([1, 3, 16, 2**31]), st.integers(1, 2), st.integers(1, 9))
def test_the_build_and_the_arguments_are_tritons(launches, x, count, warps, programs):
    fill[(programs,)](x, count, 1, num_warps=warps)
    wanted = launches[-1]
    for _ in range(2):
        launches.clear()
        builds.start(fill, programs, (x, count, 1), {"num_warps": warps}, CPU)
        assert launches == [wanted]


def test_triton_is_asked_once_unless_its_launch_is_wrapped(launches):
    def start():
        builds.start(fill, 1, (None, 5, 7), {}, CPU)

    start()
    with mock.patch.object(fill, "device_caches", None):  # Triton's own way would need them.
        start()
    with mock.patch.object(triton.JITFunction, "run") as wrapper:
        start()
    assert wrapper.call_count == 1


def test_lengths_without_end_take_no_more_memory(launches, monkeypatch):
    monkeypatch.setattr(builds, "_MOST", 3)
    for count in range(17, 30):
        builds.start(fill, 1, (None, count, 7), {}, CPU)
    assert len(builds._built) <= 3
