"""`kernelvet serve` as a process on a free port of the loopback, with real workers."""

import contextlib
import importlib.util
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from audit.stand_in import ended, until
from audit.test_cluster import cluster  # noqa: F401
from server_support import TOKEN, httpx
from support import ROOT, candidate, task
from typer.testing import CliRunner

from kernelvet.cli import app
from kernelvet.errors import UsageError
from kernelvet.server import listening

QUICK = ("--gates", "CMP-01", "--allow-torch", "--device", "cpu", "--jobs", "1")
HANGS = "__import__('time').sleep(3000)"


@contextlib.contextmanager
def serving(folder, *options, command=("kernelvet", "serve"), **variables):
    words = [Path(sys.executable).with_name(command[0]), *command[1:], "--port", "0", *options]
    variables = os.environ | {"XDG_STATE_HOME": str(folder)} | variables
    with psutil.Popen(words, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            with httpx.Client(base_url=url, timeout=600, trust_env=False, auth=("", TOKEN)) as client:
                yield server, client
        finally:
            if server.poll() is None:
                server.terminate()


def post(client, name, forward, **more):
    texts = {"reference_code": task("torch.relu(x)"), "kernel_code": candidate(forward), "measure_performance": False}
    return client.post("/evaluate", json={"task_id": name, **texts, **more})


def reaches(client, name, status):
    until(lambda: client.get(f"/status/{name}").json().get("status") == status)


def test_the_recipe(tmp_path):
    page = (ROOT / "docs" / "server.md").read_text()
    command, code = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("sh", "python"))
    with serving(tmp_path, command=shlex.split(command)) as (server, client):
        code, replaced = re.subn(r"http://127\.0\.0\.1:10907", str(client.base_url).rstrip("/"), code)
        assert replaced == 1
        said = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env={"NO_PROXY": "*"}, text=True)
        theirs = server.children(recursive=True)
    assert said == code.rpartition("# ")[2] and server.returncode == 0
    assert (tmp_path / "kernelvet" / "serve-0.sqlite3").exists()
    until(lambda: all(map(ended, theirs)), 30)


@pytest.mark.parametrize(
    ("options", "token", "said"),
    [
        (["--host", "0.0.0.0"], None, "set KERNELVET_TOKEN"),
        (["--host", "::"], None, "set KERNELVET_TOKEN"),
        ([], "", "KERNELVET_TOKEN must be"),
        (["--timeout", "nan"], None, "timeout is nan"),
        (["--jobs", "0"], None, "jobs is 0"),
        (["--device", "tpu"], None, "device is 'tpu'"),
    ],
)
def test_misuse_is_refused_before_anything_is_bound(monkeypatch, options, token, said):
    monkeypatch.setattr(listening, "listen", lambda *_: 1 / 0)
    error = CliRunner().invoke(app, ["serve", *options], env={"KERNELVET_TOKEN": token}).exception
    assert isinstance(error, UsageError) and said in str(error)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(listening, "listen", lambda *_: 1 / 0)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert importlib.util.find_spec("fastapi") is None
    assert "pip install 'kernelvet[serve]'" in str(CliRunner().invoke(app, ["serve"]).exception)


def test_the_other_commands_do_without_the_extra():
    code = "import sys, kernelvet.cli; print(*{'fastapi', 'pydantic', 'starlette', 'uvicorn'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"\n"


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ["serve", "--port", str(taken.getsockname()[1]), "--store", str(tmp_path / "tasks")]
        assert "already in use" in str(CliRunner().invoke(app, options).exception)


@pytest.mark.full
def test_a_small_load():
    command = [sys.executable, ROOT / "benchmarks" / "server_load.py", "--requests", "8", "--clients", "8"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    assert (result["faults"], result["answered rightly"], len(result["kinds"])) == ([], 8, 7)


@pytest.mark.full
def test_tasks_survive_a_server_that_is_killed(tmp_path):
    with serving(tmp_path, *QUICK, KERNELVET_TOKEN=TOKEN) as (server, client), ThreadPoolExecutor() as threads:
        timed = post(client, "timed", "x.clamp(min=0)", measure_performance=True).json()
        assert timed["kernel_runtime"] == timed["metadata"]["report"]["timing"]["candidate"]["median"] > 0
        assert timed["speedup"] > 0 and client.get("/health", auth=None).status_code == 401
        for name, forward, status in (("running", HANGS, "processing"), ("queued", "x.abs()", "pending")):
            threads.submit(post, client, name, forward)
            reaches(client, name, status)
        theirs = server.children(recursive=True)
        server.kill()
    until(lambda: all(map(ended, theirs)), 60)
    with serving(tmp_path, *QUICK) as (server, client):
        reaches(client, "running", "processing")
        assert client.delete("/tasks/running").status_code == 200
        reaches(client, "queued", "completed")
        assert client.get("/results/queued").json()["correctness"] is False
        assert client.get("/results/timed").json() == timed


@pytest.mark.full
def test_on_ray_a_timeout_and_a_cancellation_free_the_worker(cluster, tmp_path):  # noqa: F811
    address, _, variables = cluster
    with ThreadPoolExecutor() as threads, serving(tmp_path, *QUICK, "--ray", address, **variables) as (server, client):
        assert post(client, "slow", HANGS, timeout=2).json()["status"] == "timeout"
        cancelled = threads.submit(post, client, "cancelled", HANGS)
        reaches(client, "cancelled", "processing")
        assert client.delete("/tasks/cancelled").status_code == 200
        assert cancelled.result().json()["error_message"] == "cancelled"
        assert [post(client, text, text).json()["correctness"] for text in ("x.relu()", "x.abs()")] == [True, False]
        left = threads.submit(post, client, "left", HANGS)
        reaches(client, "left", "processing")
        server.terminate()
        assert (left.result().status_code, server.wait(120)) == (503, 0)
