import contextlib
import random
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelvet import hardware
from kernelvet.judge import room
from kernelvet.judge.locks import Locks, locks_on
from kernelvet.judge.room import CROWDED, Room
from kernelvet.judge.turns import Turns

GIB = 2**30


class Gpu:
    def __init__(self, path, stack):
        self.path, self.stack, self.total, self.used = path, stack, 80, [30]

    def locks(self, name="gpu"):
        return self.stack.enter_context(contextlib.closing(Locks(str(self.path), name)))

    def room(self, locks=None):
        return Room(locks or self.locks(), lambda: ((self.total - sum(self.used)) * GIB, self.total * GIB))


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "_POLL_SECONDS", 2**-8)
    monkeypatch.setattr(room, "_SHORT_PATIENCE", 4 * 2**-8)
    (device := tmp_path / "device").touch()
    with contextlib.ExitStack() as stack:
        yield Gpu(device, stack)


def never():
    raise AssertionError("it waited")


def together(*jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("seed", range(3))
def test_probes_that_allocate_late_never_overfill_the_gpu_and_all_get_their_turn(gpu, seed):
    peaks, obstacles, draw = [], [], random.Random(seed)

    def probe(own, size, delay):
        with own.claimed(size * GIB, lambda: None) as obstacle:
            obstacles.append(obstacle)
            time.sleep(delay)
            gpu.used.append(size)
            peaks.append(sum(gpu.used))
            time.sleep(0.01)
            gpu.used.remove(size)

    plans = [(gpu.room(), draw.choice([4, 8, 12, 24]), draw.uniform(0, 0.02)) for _ in range(20)]
    together(*(lambda plan=plan: probe(*plan) for plan in plans))
    assert obstacles == [None] * 20 and max(peaks) <= 80 - 4 / 3  # The smallest probe leaves a third of its size.


def test_probes_that_fit_together_run_together(gpu):
    with gpu.room().claimed(12 * GIB, never) as first, gpu.room().claimed(24 * GIB, never) as second:
        assert first is second is None


def test_a_claim_ends_with_its_probe_or_its_process_and_holds_on_one_gpu(gpu):
    with pytest.raises(ZeroDivisionError), gpu.room().claimed(24 * GIB, never):
        _ = 1 / 0
    with gpu.room(dying := gpu.locks()).claimed(24 * GIB, never):
        with pytest.raises(AssertionError, match="it waited"), gpu.room().claimed(24 * GIB, never):
            pass
        with gpu.room(gpu.locks("another")).claimed(24 * GIB, never) as elsewhere:
            dying.close()
            with gpu.room().claimed(24 * GIB, never) as afterwards:
                assert elsewhere is afterwards is None


def test_a_gpu_that_is_too_small_is_not_called_crowded(gpu):
    gpu.total, gpu.used = 24, []
    with gpu.room().claimed(24 * GIB, never) as obstacle:
        assert obstacle == "it takes about 24 GiB, too much of this GPU's 24"
    assert CROWDED not in obstacle


def test_memory_that_no_probe_will_free_is_waited_for_only_briefly(gpu):
    gpu.used, polls = [60], []
    with gpu.room().claimed(24 * GIB, lambda: polls.append(1)) as obstacle:
        assert obstacle == f"it needs about 32 GiB {CROWDED}" and len(polls) == 4


def test_a_claim_that_is_never_dropped_only_delays(gpu, monkeypatch):
    monkeypatch.setattr(room, "_PATIENCE", 16 * 2**-8)
    polls = []
    with gpu.room().claimed(24 * GIB, never):
        for waiter in [gpu.room()] * 2:
            with waiter.claimed(24 * GIB, lambda: polls.append(1)) as obstacle:
                assert obstacle is None and len(polls) == 16


def test_without_locks_it_goes_by_free_memory(gpu):
    with gpu.room(Locks()).claimed(24 * GIB, never) as obstacle:
        assert obstacle is None
    gpu.used = [60]
    with gpu.room(Locks()).claimed(24 * GIB, lambda: None) as obstacle:
        assert CROWDED in obstacle


def test_a_check_that_waits_for_room_lets_another_time_its_kernel(gpu):
    locks, timer, seen = gpu.locks(), Turns(gpu.locks(), patience=30), []
    turns, holder = Turns(locks), contextlib.ExitStack()
    holder.enter_context(gpu.room().claimed(24 * GIB, never))

    def wait():
        with gpu.room(locks).claimed(24 * GIB, turns.give_way) as obstacle:
            seen.append(obstacle)

    def measure():
        with holder, timer.alone() as alone:
            seen.append(alone)

    together(wait, measure)
    assert seen == [True, None]


@given(st.integers(1, 300 * GIB))
def test_the_room_that_workers_leave_serves_every_probe_that_the_gpu_can_hold(total):
    wanted = [hardware.room_for(size * GIB, total) or 0 for size in (4, 8, 12, 24)]
    assert hardware.room_for_huge_probes(total) == max(wanted) < total


@pytest.mark.gpu
def test_a_claim_shows_through_the_drivers_file():
    with contextlib.closing(locks_on("cuda")) as first, contextlib.closing(locks_on("cuda")) as second:
        rooms = [Room(locks, lambda: (10 * GIB, 10 * GIB)) for locks in (first, second)]
        with rooms[0].claimed(5 * GIB, lambda: None), pytest.raises(AssertionError, match="it waited"):
            rooms[1].claimed(5 * GIB, never).__enter__()
        with Room(second, torch.cuda.mem_get_info).claimed(GIB, lambda: None) as obstacle:
            assert obstacle is None
