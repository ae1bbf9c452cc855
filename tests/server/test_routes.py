"""A task's life, through HTTP."""

import contextlib
import json
import socket
from unittest.mock import Mock
from urllib.parse import quote

import pytest
from audit.stand_in import until
from hypothesis import given, settings
from hypothesis import strategies as st
from server_support import body, serving

from kernelvet.server import bodies, desk
from kernelvet.server.store import Store

REPLY = {
    *("task_id", "status", "compiled", "correctness", "decoy_kernel", "reference_runtime", "kernel_runtime", "speedup"),
    *("metadata", "error_message", "error_code", "submitted_at", "completed_at", "processing_time"),
}
JSON = {"Content-Type": "application/json"}
ECHO = "row['remarks'] = [item.options, item.entry, item.reference_entry, item.deadline]"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "state" / "tasks.sqlite3"


@pytest.fixture
def site(store):
    with serving(store, queue=3) as made:
        yield made


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("shared") / "tasks") as made:
        yield made


def raw(site, head, content=b""):
    connection = socket.create_connection(("127.0.0.1", site.client.base_url.port), 60)
    start = f"POST /evaluate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{head}\r\n\r\n"
    connection.sendall(start.encode() + content)
    return connection


@pytest.mark.parametrize("name", ["plain", "run/7 ü?#%"])
def test_a_trainer_posts_polls_and_fetches(shared, name):
    unknown = {"detect_decoy_kernel": True, "is_valid": None, "priority": "normal", "colour": [{}]}
    reply = shared.post(name, reference_backend=None, timeout=None, **unknown).json()
    assert set(reply) == REPLY and (reply["task_id"], reply["correctness"]) == (name, True)
    assert reply["submitted_at"] <= reply["completed_at"] and reply["metadata"]["report"]["schema"] == 1
    assert shared.status(quote(name))["status"] == "completed"
    assert shared.client.get(f"/results/{quote(name)}").json() == reply


@pytest.mark.parametrize(
    ("fields", "time", "allow_torch"),
    [
        ({}, True, False),
        ({"reference_backend": "Torch_Compile"}, "compiled", False),
        ({"reference_backend": "torch_compile", "measure_performance": False}, False, False),
        ({"measure_performance": False, "run_performance": True, "enable_triton_detection": False}, True, True),
        ({"enable_triton_detection": False, "run_triton_detection": True, "backend": "cuda"}, True, False),
    ],
)
def test_the_requests_fields_reach_the_check(shared, fields, time, allow_torch):
    reply = shared.post("echo", ECHO, force_refresh=True, entry_point="Net", timeout=20, **fields).json()
    options = {"time": time, "allow_torch": allow_torch, "fail_fast": False}
    assert reply["metadata"]["report"]["remarks"] == [options, "NetNew", "Net", 20]


def test_status_and_health_follow_the_queue_which_is_bounded(site):
    waiting = [site.begin("a", "hold('go')", "processing"), site.begin("b"), site.begin("c")]
    assert [site.status(name)["queue_position"] for name in "abc"] == [None, 1, 2]
    assert "not finished" in site.client.get("/results/b").json()["detail"]
    health = site.client.get("/health").json()
    assert (health["status"], health["active_tasks"], health["queue_status"]["processing"]) == ("healthy", 3, 1)
    full = site.post("d")
    assert (full.status_code, full.headers["Retry-After"], full.json()["error_code"]) == (429, "5", "RESOURCE_ERROR")
    assert site.client.get("/status/d").status_code == 404
    site.crew.release("go")
    assert [reply.result().json()["task_id"] for reply in waiting] == ["a", "b", "c"]
    assert site.post("d").json()["correctness"] and site.client.get("/health").json()["total_processed"] == 4


def test_a_repeated_task_is_judged_once_even_when_the_queue_is_full(store):
    with serving(store, queue=1) as site:
        first = site.begin("a", "hold('go')", "processing")
        content = json.dumps(body("a", "hold('go')", force_refresh=True)).encode()
        site.desk.submit = submit = Mock(wraps=site.desk.submit)
        with raw(site, f"Content-Length: {len(content)}", content) as second:
            until(lambda: submit.called, 60)
            assert site.post("a", "# other").status_code == 409 and site.post("b").status_code == 429
            site.crew.release("go")
            assert second.recv(12) == b"HTTP/1.1 200"
        assert site.post("a", "hold('go')", timeout=9).json() == first.result().json()
        assert site.post("a", "# other").status_code == 409 and list(site.crew.calls) == ["a"]


def test_force_refresh_judges_again_and_replaces_another_task(site):
    assert site.post("a").json()["correctness"] and site.post("a", force_refresh=True).json()["correctness"]
    replaced = site.begin("a", "hold()", "processing", force_refresh=True)
    site.crew.held()
    newest = site.post("a", "# newest", force_refresh=True).json()
    assert newest["correctness"] and site.client.get("/results/a").json() == newest
    assert "replaced" in replaced.result().json()["error_message"] and list(site.crew.calls) == ["a"] * 4


def test_cancelling_answers_the_waiting_client_and_frees_the_worker(site):
    running, queued = site.begin("a", "hold('go')", "processing"), site.begin("b")
    for name, waiting in (("b", queued), ("a", running)):
        assert site.client.delete(f"/tasks/{name}").status_code == 200
        reply = waiting.result().json()
        assert (reply["status"], reply["correctness"], reply["error_message"]) == ("failed", None, "cancelled")
        assert site.status(name)["error_message"] == "cancelled"
        assert site.client.delete(f"/tasks/{name}").status_code == 404
    assert site.post("c").json()["correctness"] and list(site.crew.calls) == ["a", "c"]
    assert site.post("b").json()["correctness"]


def test_a_task_past_its_timeout_is_stopped_and_may_be_sent_again(site):
    reply = site.post("a", "hold('go')", timeout=0.05).json()
    assert (reply["status"], reply["error_code"], reply["correctness"]) == ("timeout", "TIMEOUT_ERROR", None)
    site.crew.held("go", 0)
    site.crew.release("go")
    assert site.status("a")["status"] == "timeout" and site.post("a", "hold('go')").json()["correctness"]


def test_a_task_outlives_its_client_and_half_a_body_is_no_task(site, capfd):
    content = json.dumps(body("a", "hold('go')")).encode()
    with raw(site, f"Content-Length: {len(content)}", content):
        site.crew.held("go")
    content = json.dumps(body("b")).encode()
    raw(site, f"Content-Length: {len(content) + 1}", content).close()
    until(lambda: not site.handlers, 30)
    site.crew.release("go")
    until(lambda: site.status("a")["status"] == "completed", 60)
    assert list(site.crew.calls) == ["a"] and site.client.get("/status/b").status_code == 404
    assert capfd.readouterr().err == ""


def test_a_batch_is_answered_in_order_and_accepted_whole_or_not_at_all(site):
    reply = site.batch(body("a"), body("b", "raise Lost('fell over')"), body("a")).json()
    assert [(result["task_id"], result["correctness"]) for result in reply["results"]] == [
        ("a", True),
        ("b", None),
        ("a", True),
    ]
    assert (reply["batch_id"], reply["total_tasks"], reply["completed_tasks"], reply["failed_tasks"]) == ("b", 3, 2, 1)
    site.begin("held", "hold()", "processing")
    for status, others in (
        (429, [body("y"), body("z")]),
        (413, [body("y"), body("z"), body("w")]),
        (409, [body("a", "# other")]),
        (400, [body("x", "# other")]),
        (400, [{"task_id": "y"}]),
        (400, [body("x")] * 100),
    ):
        assert site.batch(body("x"), *others).status_code == status
        assert site.client.get("/status/x").status_code == 404


def test_accepted_tasks_and_results_outlast_any_number_of_clean_stops(store):
    with serving(store) as site:
        done = site.post("done").json()
        waiting = [site.begin("a", "hold('go')", "processing"), site.begin("b")]
    assert [(reply.result().status_code, reply.result().headers["Retry-After"]) for reply in waiting] == [
        (503, "5")
    ] * 2
    for _ in range(desk.MOST_TRIES):
        with serving(store, queue=1) as site:
            until(lambda: site.status("a")["status"] == "processing", 60)
    with serving(store) as site:
        site.crew.release("go")
        assert site.post("b").json()["correctness"] and site.status("a")["status"] == "completed"
        assert site.post("done").json() == done and list(site.crew.calls) == ["a", "b"]
    with serving(store, fragile_is_correct=True) as site:
        assert site.post("done").json()["correctness"] and list(site.crew.calls) == ["done"]


def test_a_task_that_keeps_ending_the_server_is_given_up(store):
    with serving(store) as site:
        site.begin("held", "hold('go')", "processing")
        site.begin("fatal", "raise OSError('the disk is full')")
        site.begin("after")
    for _ in range(desk.MOST_TRIES):
        with serving(store) as site:
            site.crew.release("go")
            assert str(until(lambda: site.desk.failure, 60)) == "the disk is full"
    with serving(store) as site:
        assert site.post("after").json()["correctness"] and "died 3 times" in site.status("fatal")["error_message"]


def test_a_store_that_cannot_be_written_loses_nothing(store):
    with serving(store) as site:
        held = site.begin("a", "hold('go')", "processing")
        site.store._db.execute("PRAGMA query_only = ON")
        assert site.post("b").status_code == 503 and site.client.get("/status/b").status_code == 404
        site.crew.release("go")
        assert held.result().status_code == 503 and "cannot write to the store" in str(site.desk.failure)
    with contextlib.closing(Store(store, 1)) as reopened:
        assert [order.id for order, *_ in reopened.unfinished()] == ["a"]


def test_an_oversized_body_is_refused_however_it_is_sent(shared, monkeypatch):
    with raw(shared, f"Content-Length: {bodies.MOST_BYTES + 1}") as unsent:
        assert unsent.recv(12) == b"HTTP/1.1 413"
    content = json.dumps(body("large", padding=" " * 200_000)).encode()
    for limit, status in ((len(content) - 1, 413), (len(content), 200)):
        monkeypatch.setattr(bodies, "MOST_BYTES", limit)
        for form in (content, (content[at : at + 999] for at in range(0, len(content), 999))):
            assert shared.client.post("/evaluate", content=form, headers=JSON).status_code == status


def test_a_body_that_stalls_is_given_up(shared, monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.05)
    with raw(shared, "Content-Length: 10", b"{") as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("task_id", value) for value in ("", "x" * 101, "a\nb", 7, None)),
        *(("timeout", value) for value in (0, 3601, "soon", float("nan"))),
        *(("entry_point", value) for value in ("A):\n pass", "class", "")),
        ("reference_code", None),
        ("kernel_code", "#" * 100_001),
        ("workflow", "kernel_simple"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_field_is_named(shared, field, value):
    reply = shared.client.post("/evaluate", content=json.dumps(body("bad") | {field: value}), headers=JSON)
    assert (reply.status_code, reply.json()["error_code"]) == (400, "VALIDATION_ERROR")
    assert reply.json()["detail"].startswith(field) and len(reply.content) < 300


@pytest.mark.parametrize("content", [b"", b"[]", b"{", b"\xff", b"[" * 100_000, b'{"task_id": "\\ud800"}'], ids=len)
def test_a_body_that_is_no_request_is_refused(shared, content):
    assert shared.client.post("/evaluate", content=content, headers=JSON).status_code == 400


def test_a_body_saved_on_windows_is_read(shared):
    content = json.dumps(body("windows"), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    reply = shared.client.post(
        "/evaluate", content=content, headers={"Content-Type": "Application/JSON; charset=utf-8"}
    )
    assert reply.json()["correctness"]


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3)


@given(
    st.dictionaries(
        st.sampled_from(sorted(bodies.Evaluation.model_fields.keys() - {"kernel_code"})), VALUES, max_size=2
    )
)
def test_any_value_in_any_field_is_served_or_refused(shared, fields):
    reply = shared.client.post("/evaluate", content=json.dumps(body("any") | fields), headers=JSON)
    assert reply.status_code in (200, 400, 409)
    if reply.status_code == 200:
        assert shared.client.get(f"/results/{quote(reply.json()['task_id'], safe='')}").json() == reply.json()


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["1", "2", "cancel"]), st.booleans()), max_size=16))
def test_no_client_gets_another_kernels_verdict(shared, acts):
    def act(name, what, force):
        if what == "cancel":
            return shared.client.delete(f"/tasks/{name}").status_code in (200, 404)
        reply = shared.post(name, f"row['seed'] = {what}", force_refresh=force)
        if reply.status_code != 200:
            return reply.status_code == 409 and not force
        return reply.json()["correctness"] is None or reply.json()["metadata"]["report"]["seed"] == int(what)

    assert all(shared.threads.map(lambda arguments: act(*arguments), acts))
    assert shared.client.get("/health").json()["active_tasks"] == 0
