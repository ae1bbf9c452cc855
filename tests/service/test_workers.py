"""The service with real workers."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest
from audit import stand_in
from audit.stand_in import SETTINGS, ended, until
from support import candidate, task

from kernelvet.audit.pool import Pool
from kernelvet.service.request import JUDGING, Request
from kernelvet.service.standing import Service

RELU = task("torch.relu(x)")
HANGS = candidate("while True: pass\nreturn x")


def request(subject, reference=RELU, options=(), **more):
    return Request("id", "p", reference, subject, options={"allow_torch": True, **dict(options)}, **more)


@pytest.fixture(scope="module")
def service():
    with contextlib.closing(Service(Pool(True, JUDGING), SETTINGS, 1)) as made:
        yield made


def test_a_request_is_a_check(service):
    named = RELU.replace("class Model", "class Net") + "\nModel = None"
    asked = [
        request(candidate("x.clamp(min=0)")),
        request(candidate("x.abs()"), options={"seed": 5}),
        request(candidate("x.relu()").replace("ModelNew", "NetNew"), named, entry="NetNew", reference_entry="Net"),
        request("", reference=RELU + "\n1 / 0"),
        request("", options={"sandbox": False, "colour": 1}),
    ]
    right, wrong, renamed, unusable, misused = (future.result(300) for future in list(map(service.submit, asked)))
    assert [(row["verdict"], row["seed"]) for row in (right, wrong, renamed)] == [
        ("pass", 1),
        ("broken", 5),
        ("pass", 1),
    ]
    assert "ZeroDivisionError" in unusable["error"] and misused["error"] == "a request cannot set colour, sandbox"


@pytest.mark.full
def test_a_deadline_and_a_cancellation_end_every_process_of_the_check(service):
    def processes():
        return {process for process in psutil.Process().children(recursive=True) if not ended(process)}

    assert service.submit(request(HANGS, deadline=2)).result(300)["timed_out"]
    service.warm()
    idle, future = processes(), service.submit(request(HANGS))
    runners = until(lambda: processes() - idle)
    assert future.cancel()
    until(lambda: all(map(ended, runners)), 30)
    assert service.submit(request(candidate("x.relu()"))).result(300)["verdict"] == "pass"


@pytest.mark.full
def test_a_reference_that_ends_its_worker_costs_only_its_own_request(service):
    lost, after = service.submit(request("", RELU + "\nos._exit(7)")), service.submit(request(candidate("x.relu()")))
    assert "exited with status 7" in lost.result(300)["error"] and after.result(300)["verdict"] == "pass"


@pytest.mark.full
def test_the_interpreter_exits_with_a_check_under_way_and_leaves_nothing(tmp_path):
    code = """
import threading, psutil
from audit.stand_in import NAME, SETTINGS
from kernelvet.audit.pool import Pool
from kernelvet.service.request import Request
from kernelvet.service.standing import Service
service, started = Service(Pool(True, NAME), SETTINGS, 1), threading.Event()
service.submit(Request("id", "p", "", "time.sleep(3000)"), started.set)
started.wait()
print(*(process.pid for process in psutil.Process().children(recursive=True)), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=stand_in.TESTS, env=variables, **pipes) as program:
        try:
            theirs = [psutil.Process(int(pid)) for pid in program.stdout.readline().split()]
            assert program.communicate("\n", 120) == ("", "") and program.returncode == 0
        finally:
            program.kill()
    assert not list(tmp_path.glob("kernelvet-*"))
    until(lambda: len(theirs) >= 3 and all(map(ended, theirs)), 30)
