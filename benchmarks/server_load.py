"""Load `kernelvet serve`, which this starts on the loopback, with right, wrong, crashing and hanging kernels.

It prints one JSON object, and exits 1 unless each request was answered once, and rightly, with flat memory.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

GATES = "CMP-01,MEM-01,INT-01"
ROLLOUTS = 5  # requests for each reference
FLAT = {"server": 8, "worker": 32}  # MiB by which the last fifth may exceed the second
LONGEST_SECONDS = 3600

REFERENCE = """\
import os, torch
{top}
class Model(torch.nn.Module):
    def forward(self, x):
        return x * {factor}

def get_inputs():
    return [torch.randn(4, 32)]
"""
CANDIDATE = """\
import os, time, torch, triton, triton.language as tl

@triton.jit
def scale(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * {factor}, mask=at < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        {fault}
        x = x.contiguous()
        y = torch.empty_like(x)
        scale[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
        return y
"""


@dataclass(frozen=True)
class Kind:
    status: str
    correctness: bool | None
    said: str = ""  # in the reply's error_message
    fault: str = "pass"  # the candidate's first statement
    top: str = ""  # the reference's
    timeout: float = 300


KINDS = {
    "right": Kind("completed", True),
    "wrong": Kind("completed", False, "wrong", "x = x + 1"),
    "crashes": Kind("completed", False, "crashes", "os.abort()"),
    "does not build": Kind("failed", False, "syntax error", "("),
    "hangs": Kind("completed", False, "hangs", "time.sleep(1e6)"),
    "outlasts its timeout": Kind("timeout", None, "not judged within", "while True: pass", timeout=1),
    "ends its worker": Kind("failed", None, "workers were lost", top="os._exit(1)"),
}
MIX = ["wrong", "crashes", "hangs", "does not build", *["right", "right", "wrong"] * 5, "crashes"]


def kind_of(number: int, count: int) -> str:
    """Workers are lost only in the first fifth. After it a new worker would hide the growth of an old one."""
    if number % 10 < 2 and number < max(2, count // 5):
        return ("outlasts its timeout", "ends its worker")[number % 10]
    return MIX[(number - 2) % len(MIX)]


@contextlib.contextmanager
def serving(options: list[str]) -> Iterator[tuple[psutil.Popen, str]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", "from kernelvet.cli import main; main()", "serve", "--port", "0"]
        command += ["--store", str(Path(folder, "tasks")), "--gates", GATES, "--fail-fast", *options]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not (address := re.search(r"http://\S+", server.stdout.readline())):
                    sys.exit("the server did not start")
                yield server, address[0]
            finally:
                if server.poll() is None:
                    server.terminate()


def ask(client: httpx.Client, number: int, name: str) -> tuple[float, str | None]:
    """As KernelGYM's trainer does, but never twice. The seconds until the reply, and what is wrong with it."""
    kind, factor, task = KINDS[name], 2 + number // ROLLOUTS, f"task-{number}"
    body = {
        "task_id": task,
        "reference_code": REFERENCE.format(factor=factor, top=kind.top),
        "kernel_code": CANDIDATE.format(factor=factor, fault=kind.fault),
        "timeout": kind.timeout,
        "measure_performance": False,
    }
    began = time.monotonic()
    try:
        reply = client.post("/evaluate", json=body).raise_for_status().json()
        seconds = time.monotonic() - began
        status, stored = (client.get(f"/{route}/{task}").raise_for_status().json() for route in ("status", "results"))
    except httpx.HTTPError as error:
        return time.monotonic() - began, f"{task} ({name}): {error!r}"
    got, said = (reply["task_id"], reply["status"], reply["correctness"]), reply["error_message"] or ""
    if got != (task, kind.status, kind.correctness) or kind.said not in said:
        return seconds, f"{task} ({name}): {got} {said}"
    return seconds, None if stored == reply and status["status"] == kind.status else f"{task} has two answers"


def sample(server: psutil.Process) -> dict[str, float]:
    """In MiB: the resident memory of the server and of its largest worker, and the proportional set of all."""
    workers = [worker for nursery in server.children() for warden in nursery.children() for worker in warden.children()]
    everything = 0
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            everything += process.memory_full_info().pss
    largest = max((worker.memory_info().rss for worker in workers), default=0)
    return {"server": server.memory_info().rss / 2**20, "worker": largest / 2**20, "all processes": everything / 2**20}


def load(server: psutil.Process, url: str, count: int, clients: int) -> dict[str, Any]:
    kinds = [kind_of(number, count) for number in range(count)]
    fifths: list[list[dict[str, float]]] = [[] for _ in range(5)]
    began, most_at_once = time.monotonic(), 0
    client = httpx.Client(base_url=url, timeout=LONGEST_SECONDS, limits=httpx.Limits(), trust_env=False)
    with client, ThreadPoolExecutor(clients) as threads:
        asked = [threads.submit(ask, client, number, name) for number, name in enumerate(kinds)]
        try:
            while (progress := wait(asked, 0.5)).not_done:
                if time.monotonic() - began > LONGEST_SECONDS:
                    sys.exit(f"not finished within {LONGEST_SECONDS} s")
                most_at_once = max(most_at_once, client.get("/health").json()["active_tasks"])
                with contextlib.suppress(psutil.Error):
                    fifths[5 * len(progress.done) // count].append(sample(server))
        except BaseException:
            server.terminate()  # So that the clients stop waiting.
            raise
        finished = client.get("/health").json()["total_processed"]
    waits, faults = zip(*(future.result() for future in asked))
    memory = {
        name: [round(statistics.median(taken[name] for taken in fifth), 1) if fifth else None for fifth in fifths]
        for name in (*FLAT, "all processes")
    }
    return {
        "requests": count,
        "clients": clients,
        "kinds": Counter(kinds),
        "most unfinished at once": most_at_once,
        "answered rightly": faults.count(None),
        "finished by the server": finished,
        "seconds": round(time.monotonic() - began, 1),
        "wait in seconds": {"median": round(statistics.median(waits), 1), "longest": round(max(waits), 1)},
        "median MiB in each fifth": memory,
        "faults": [*filter(None, faults), *[f"the server finished {finished} tasks"] * (finished != count)],
    }


def growth(memory: dict[str, list[float | None]]) -> list[str]:
    faults = []
    for name, allowed in FLAT.items():
        early, late = memory[name][1], memory[name][4]
        if early is None or late is None:
            faults.append(f"too few samples of the {name}'s memory")
        elif late - early > allowed:
            faults.append(f"the {name} grew by {late - early:.1f} MiB")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--timeout", default="5", help="seconds for one probe, after which a candidate hangs")
    parser.add_argument("--jobs", help="workers")
    args = parser.parse_args()
    if not (1 <= args.clients <= 1000 and 1 <= args.requests <= 10_000):
        parser.error("give 1 to 1,000 clients and 1 to 10,000 requests")
    with serving(["--timeout", args.timeout, *["--jobs", args.jobs] * bool(args.jobs)]) as (server, url):
        result = load(server, url, args.requests, args.clients)
    if args.requests >= 100:
        result["faults"] += growth(result["median MiB in each fifth"])
    else:
        result["skipped"] = "whether memory is flat, which takes 100 requests to tell"
    print(json.dumps(result, indent=1))
    sys.exit(bool(result["faults"]))


if __name__ == "__main__":
    main()
