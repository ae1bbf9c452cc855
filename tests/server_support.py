"""The real HTTP server in a thread, on a free port of the loopback, with `service_support`'s workers."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from audit.stand_in import SETTINGS, until
from service_support import Crew, service_of

pytest.importorskip("fastapi")

import httpx

from kernelvet.server import guard, listening
from kernelvet.server.desk import Desk
from kernelvet.server.policy import Policy
from kernelvet.server.store import Store

TOKEN = "0123456789abcdef"


def body(name, code="", **more):
    return {"task_id": str(name), "reference_code": "# reference", "kernel_code": code, **more}


class Site:
    def __init__(self, client, crew, desk, store, threads, server):
        self.handlers = server.server_state.tasks
        self.client, self.crew, self.desk, self.store, self.threads = client, crew, desk, store, threads

    def post(self, name, code="", **more):
        return self.client.post("/evaluate", json=body(name, code, **more))

    def batch(self, *tasks):
        return self.client.post("/evaluate/batch", json={"batch_id": "b", "tasks": tasks})

    def begin(self, name, code="", state="pending", **more):
        """Post without waiting for the reply, until the task has this status."""
        reply = self.threads.submit(self.post, name, code, **more)
        until(lambda: self.status(name).get("status") == state, 60)
        return reply

    def status(self, name):
        return self.client.get(f"/status/{name}").json()


@contextlib.contextmanager
def serving(path, workers=1, queue=8, keep=100, token=None, fragile_is_correct=False):
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(16))
        listener = stack.enter_context(listening.listen(guard.address("127.0.0.1", token), 0))
        url = listening.url(listener)
        client = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False))
        store = stack.enter_context(contextlib.closing(Store(path, keep)))
        service = stack.enter_context(contextlib.closing(service_of(crew := Crew(workers))))
        policy = Policy(settings=SETTINGS, fragile_is_correct=fragile_is_correct)
        server = listening.Server(desk := Desk(service, store, policy, queue), token)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            until(lambda: server.started or not thread.is_alive(), 60)
            yield Site(client, crew, desk, store, threads, server)
        finally:
            server.should_exit = True
            thread.join()
            threads.shutdown()
