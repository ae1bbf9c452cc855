import contextlib
import itertools
import threading
import time

import pytest

from kernelvet.judge.locks import Locks, locks_on
from kernelvet.judge.turns import Turns


@pytest.fixture
def join(tmp_path):
    (device := tmp_path / "device").touch()
    with contextlib.ExitStack() as stack:

        def join(name="gpu", **options):
            turns = Turns(locks := stack.enter_context(contextlib.closing(Locks(str(device), name))), **options)
            turns.close = locks.close
            return turns

        yield join


def test_nobody_works_while_another_has_the_gpu_alone(join):
    events, done = [], threading.Event()

    def check(turns):
        while not done.is_set():
            turns.give_way()
            events.append("probe")
            time.sleep(0.003)
            events.append("probe")
        turns.close()

    def timer(turns):
        for _ in range(3):
            with turns.alone() as alone:
                events.append(alone)
                time.sleep(0.03)
                events.append("end")
        turns.close()

    checks, timers = (
        [threading.Thread(target=work, args=[turns]) for turns in [join(), join()]] for work in (check, timer)
    )
    for thread in checks + timers:
        thread.start()
    for thread in timers:
        thread.join()
    done.set()
    for thread in checks:
        thread.join()
    assert [after for event, after in itertools.pairwise(events) if event is True] == ["end"] * 6
    assert "probe" in events


def test_a_neighbour_that_never_gives_way_is_waited_for_only_so_long(join):
    neighbour, timer = join(), join(patience=0.05)
    with timer.alone() as alone:
        assert not alone
    neighbour.close()
    with timer.alone() as alone:
        assert alone


def test_another_gpu_is_not_waited_for(join):
    join("first")
    with join("second", patience=0.05).alone() as alone:
        assert alone


def test_with_no_file_nobody_is_known_to_have_given_way(tmp_path):
    with Turns(Locks(str(tmp_path / "missing"))).alone() as alone:
        assert not alone


@pytest.mark.gpu
def test_the_drivers_file_can_be_locked():
    with contextlib.closing(locks_on("cuda")) as locks, Turns(locks).alone() as alone:
        assert alone
