"""A candidate that takes without end gets a verdict, and leaves no process or file."""

import os
import secrets
import tempfile

import psutil
import pytest
from support import candidate, check, said, task

from kernelvet.runner.sandbox import usage
from kernelvet.runner.spawn import zygote

DOUBLE = task("2 * x")
SOCKET = (
    "import gc, socket, struct\nwire = next(o for o in gc.get_objects() if type(o) is socket.socket and o.fileno() > 0)"
)
SLEEPERS = "import subprocess\nfor _ in range(300): subprocess.Popen(['sleep', '{mark}'], start_new_session=True)"

GREED = {
    "loops": ("while True: pass", "hangs"),
    "loops deaf to signals": (
        "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\nwhile True: pass",
        "hangs",
    ),
    "stops itself": ("os.kill(os.getpid(), 19)", "hangs"),
    "allocates": ("hoard = [torch.ones(2**22) for _ in range(2**8)]", "0.5 GiB of host memory"),
    "allocates shared memory": (
        "import mmap\nhoard = [mmap.mmap(-1, 2**24) for _ in range(64)]\nfor part in hoard: part.write(bytes(2**24))",
        "0.5 GiB of host memory",
    ),
    "forks": (SLEEPERS, "128 processes"),
    "fills the disk": ("for n in range(8): open(str(n), 'wb').write(bytes(2**24))", "GiB of files"),
    "fills nameless files": (
        "import tempfile\nfile = tempfile.TemporaryFile()\nfile.write(bytes(2**27))",
        "GiB of files",
    ),
    "makes many files": ("for n in range(3000): open(str(n), 'w').close()", "GiB of files"),
    "floods stdout": ("while True: os.write(1, bytes(2**16)), os.write(2, bytes(2**16))", "hangs"),
    "segfaults": ("import ctypes\nctypes.string_at(0)", "Segmentation fault"),
    "kills its group": ("os.kill(0, 9)", "Killed"),
    "sends garbage": (f"{SOCKET}\nwhile True: wire.sendall(b'garbage!' * 512)", "cannot be read"),
    "sends half a message": (f"{SOCKET}\nwire.sendall(struct.pack('<Q', 1000))", "hangs"),
    "chatters": (f"{SOCKET}\nwhile True: wire.sendall(struct.pack('<Q', 10) + b'[[],false]')", "hangs"),
}


@pytest.mark.parametrize("name", GREED)
def test_greed_ends_in_a_verdict_with_nothing_left(name, monkeypatch, tmp_path):
    code, words = GREED[name]
    mark = f"99.{secrets.randbelow(10**9)}"
    monkeypatch.setattr(usage, "MOST_STORED", 2**26)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    top = f"{code.format(mark=mark)}\nimport time\ntime.sleep(99)"
    timeout = 1 if words == "hangs" else 60
    report = check(
        DOUBLE, candidate(f"{top}\nreturn x"), gates="CMP-01", fail_fast=True, timeout=timeout, memory_limit=0.5
    )
    assert report.verdict == "broken" and words in said(report)
    assert not psutil.Process(zygote().process.pid).children()
    assert not [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]
    assert not [entry for entry in os.listdir(tmp_path) if entry.startswith("kernelvet-")]


def test_a_flood_that_ends_costs_nothing(capfd):
    report = check(DOUBLE, candidate("print('flood' * 2**20)\nreturn 2 * x"), gates="ORD-03")
    assert report.verdict == "pass" and "flood" not in capfd.readouterr().out


def test_a_full_scratch_folder_is_not_held_against_the_next_probe(monkeypatch):
    monkeypatch.setattr(usage, "MOST_STORED", 2**24)
    fill = "if x.shape == (7, 61):\n    open('big', 'wb').write(bytes(2**25)), time.sleep(99)"
    body = f"{fill}\nassert not os.path.exists('big')\nreturn 2 * x"
    report = check(DOUBLE, candidate(body, top="import time"), gates="CMP-03")
    assert report.verdict == "fragile" and ["GiB of files" in f.message for f in report.findings] == [True]
