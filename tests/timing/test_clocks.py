import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kernelvet.runner.timing import clocks
from kernelvet.runner.timing.flush import Flush
from kernelvet.runner.timing.rehearsal import Rehearsal


class Writes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.zero_.default:
            self.sizes.append(args[0].nbytes)
        return function(*args, **(kwargs or {}))


@given(st.floats(0, 1e14), st.lists(st.booleans(), min_size=1, max_size=5))
def test_every_flush_writes_as_much(speed, heads):
    flush = Flush("meta", speed)
    for early in heads:
        with Writes() as writes:
            if early:
                flush.send_head()
            flush.run()
        assert sum(writes.sizes) == 2**29
        assert not early or writes.sizes[0] <= speed * 3e-5


def test_a_hiccup_is_not_charged(monkeypatch):
    ticks = itertools.accumulate([0, 10, 5, 9000, 5, 12])
    monkeypatch.setattr(clocks.time, "perf_counter_ns", lambda: next(ticks))
    clock = clocks.HostClock()
    clock.begin(3)
    for _ in range(3):
        clock.start()
        clock.stop()
    assert clock.nanoseconds() == 3 * 12


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_only_a_call_that_leaves_the_gpu_idle_gets_the_head_of_a_flush(waits):
    torch.cuda.synchronize()
    clock = clocks.DeviceClock(triton_kernels=False)
    clock.begin(1)
    clock.start()
    with Writes() as writes:
        torch.cuda._sleep(10**9)
        if waits:
            torch.cuda.synchronize()
        clock.stop()
    assert [0 < size < 2**28 for size in writes.sizes] == [True] * waits
    assert clock.nanoseconds() > 10**8


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_a_launch_is_rehearsed_only_after_a_call_that_waited(waits):
    clock = clocks.DeviceClock(triton_kernels=True)
    clock.begin(2)
    torch.cuda._sleep(10**9)
    clock.start()
    if waits:
        torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    clock.stop()
    with mock.patch.object(Rehearsal, "run", autospec=True, side_effect=Rehearsal.run) as rehearsed:
        clock.start()
    assert rehearsed.call_count == waits
