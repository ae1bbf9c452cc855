"""The service's decisions, with threads for workers."""

import contextlib
import gc
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from audit.stand_in import until
from hypothesis import given, settings
from hypothesis import strategies as st
from service_support import Crew, service_of

from kernelvet.audit import dispatch
from kernelvet.errors import KernelvetError, UsageError
from kernelvet.service import standing
from kernelvet.service.request import Request

CROWDED = "row = row if alone else None"
OUTCOMES = {
    "": "pass",
    CROWDED: "pass",
    "raise Lost('fell over')": "two workers were lost",
    "raise Unavailable('moved')": "8 workers went away",
    "hold()": "not judged within",
}


def request(name, candidate="", reference="", **more):
    return Request(str(name), "p", reference, candidate, **more)


@contextlib.contextmanager
def serving(count=1, **more):
    with contextlib.closing(service_of(crew := Crew(count, **more))) as service:
        yield service, crew


@pytest.fixture(autouse=True, scope="module")
def brisk():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(standing, "_STEP_SECONDS", 0.005)
        patch.setattr(dispatch, "RETRY_SECONDS", 0.001)
        yield


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(list(OUTCOMES)), st.sampled_from("ab"), st.booleans()), max_size=12),
    st.integers(1, 3),
)
def test_each_request_gets_its_own_row_whatever_befalls_the_others(kinds, count):
    def ask(numbered):
        number, (candidate, reference, cancel) = numbered
        future = service.submit(request(number, candidate, reference, deadline=0.01 if candidate == "hold()" else None))
        return future, cancel and future.cancel()

    with serving(count) as (service, crew), ThreadPoolExecutor(4) as threads:
        asked = list(threads.map(ask, enumerate(kinds)))
        assert not wait([future for future, _ in asked], 60).not_done
        assert service.submit(request("last")).result(60)["verdict"] == "pass"
        crew.held(count=0)
    for number, ((candidate, _, _), (future, cancelled)) in enumerate(zip(kinds, asked)):
        if not cancelled:
            row = future.result()
            assert row["id"] == str(number) and (row.get("verdict") or row["error"]).startswith(OUTCOMES[candidate])
            assert row.get("timed_out", False) == (candidate == "hold()")


def test_one_request_may_be_submitted_twice():
    with serving() as (service, crew):
        twice = request("same", "hold('go')")
        futures = [service.submit(twice), service.submit(twice)]
        crew.release("go")
        assert [future.result(60)["id"] for future in futures] == list(crew.calls) == ["same", "same"]


def test_cancelling_stops_a_running_request_and_skips_a_queued_one():
    with serving() as (service, crew):
        started = []
        running, queued, last = (
            service.submit(request(name, candidate), lambda name=name: started.append(name))
            for name, candidate in (("running", "hold()"), ("queued", ""), ("last", ""))
        )
        crew.held()
        assert queued.cancel() and running.cancel()
        assert last.result(60)["verdict"] == "pass"
        assert started == list(crew.calls) == ["running", "last"] and crew.starts == 2


def test_waiting_does_not_count_against_a_deadline():
    with serving() as (service, _):
        slow = [service.submit(request(n, "hold()", deadline=0.4)) for n in range(3)]
        quick = service.submit(request("quick", deadline=1))
        assert quick.result(60)["verdict"] == "pass" and all(future.result()["timed_out"] for future in slow)


@pytest.mark.parametrize("candidate", ["", CROWDED])
def test_a_stream_for_one_reference_does_not_starve_another(candidate):
    with serving() as (service, crew):
        service.submit(request("first", "hold('go')", "busy"))
        crew.held("go")
        other = service.submit(request("other", candidate, "rare"))
        stream = [service.submit(request(n, "", "busy")) for n in range(100)]
        crew.release("go")
        assert not wait([other, *stream], 60).not_done
        assert 1 < max(at for at, name in enumerate(crew.calls) if name == "other") <= standing._PATIENCE + 3


def test_a_worker_is_renewed_after_many_requests(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_JOBS_A_PROCESS", 3)
    with serving() as (service, crew):
        assert all(service.submit(request(n)).result(60)["verdict"] == "pass" for n in range(7))
        assert crew.starts == 3


def test_a_worker_that_would_not_start_for_a_while_is_used_again():
    with serving(2) as (service, crew):
        service.submit(request("first", "hold()"))
        crew.held()
        crew.broken = True
        second = service.submit(request("second"))
        until(lambda: crew.starts > 10, 60)
        crew.broken = False
        assert second.result(60)["verdict"] == "pass"


@pytest.mark.parametrize("worked", [False, True])
def test_when_no_worker_starts_every_request_fails_with_the_cause(worked):
    with serving(2) as (service, crew):
        if worked:
            assert service.warm() == []
        crew.broken = True
        for worker in crew.all:
            worker.rest()
        with pytest.raises(UsageError, match=r"no worker starts.*no driver"):
            service.submit(request(1)).result(60)
        with pytest.raises(UsageError, match="no worker starts"):
            service.submit(request(2))
        assert crew.closed


def test_closing_fails_what_is_unfinished_and_may_be_done_twice_or_from_a_callback():
    with serving(2) as (service, crew):
        running, closing = service.submit(request(1, "hold()")), service.submit(request(2, "hold('go')"))
        closing.add_done_callback(lambda _: service.close())
        crew.held()
        crew.release("go")
        with pytest.raises(KernelvetError, match="shut down"):
            running.result(60)
        service.close()
        assert crew.closed and closing.result()["verdict"] == "pass"
        with pytest.raises(KernelvetError, match="shut down"):
            service.submit(request(3))


def test_a_crew_that_has_no_workers_to_give_is_closed():
    crew = Crew()
    crew.workers = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        service_of(crew)
    assert crew.closed


def test_misuse_is_refused_and_harms_no_other_request(monkeypatch):
    with serving() as (service, _):
        with pytest.raises(UsageError, match="cannot be sent"):
            service.submit(request(1, options={"progress": lambda *_: None}))
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: -1)
            with pytest.raises(UsageError, match="forked"):
                service.submit(request(2))
            service.close()
        assert service.submit(request(3)).result(60)["verdict"] == "pass"


def test_nothing_is_kept_of_finished_or_cancelled_requests():
    def traffic():
        futures = [service.submit(request(n, reference=f"{n}" + "#" * 50_000)) for n in range(100)]
        for future in futures[::2]:
            future.cancel()
        assert not wait(futures, 60).not_done
        service.warm()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with serving(2) as (service, _):
            assert -traffic() + traffic() < 500_000  # The requests of one round hold 5,000,000.
    finally:
        tracemalloc.stop()
