import contextlib
import os
import sys

import pytest

from kernelvet.runner import sanitizer
from kernelvet.runner.process import Limits, Runner
from kernelvet.runner.sandbox import choice
from kernelvet.source import Source
from kernelvet.task.candidate import Candidate

LIMITS = Limits(120, 120, 2**34)
MOCK = f"""#!{sys.executable}
import os, subprocess, sys
words, options = sys.argv[1:], {{}}
while words[0].startswith("--"):
    options[words[0]], words = words[1], words[2:]
assert options["--tool"] == "memcheck"
open(options["--log-file"], "w").write("========= COMPUTE-SANITIZER\\n")
subprocess.run(words, env={{**os.environ, "MOCK_LOG": options["--log-file"]}})
sys.exit(11)
"""


def record(kind, place):
    lines = [
        kind,
        f"    at {place}",
        "    by thread (1,0,0) in block (0,0,0)",
        "    Access to 0x7f00 is out of bounds",
        "",
    ]
    return "".join(f"========= {line}\n" for line in lines)


READ = record("Invalid __global__ read of size 4 bytes", "twice+0x70 in c.py:9")
WRITE = record("Invalid __shared__ write of size 2 bytes", "tile+0x10")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def put(text):
        (tmp_path / "compute-sanitizer").write_text(text)
        (tmp_path / "compute-sanitizer").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(choice, "_settled", {})

    return put


def sanitized(code, device="cpu"):
    return contextlib.closing(Runner(Candidate("c.py", Source("c.py", code)), device, None, sanitize=True))


def test_errors_outlast_the_runner_that_made_them(install):
    install(MOCK)
    code = f"""
import ctypes, os
assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
with open(getenv(b"MOCK_LOG"), "a") as log:
    log.write({READ * 3!r})
os.abort()
"""
    with sanitized(code) as runner, contextlib.closing(Runner(Candidate("c", Source("c", "")), "cpu", None)) as plain:
        loaded = runner.load(LIMITS)
        assert (loaded.status, loaded.exited) == ("crashed", False)
        assert runner.sanitizer_errors() == ["Invalid __global__ read of size 4 bytes in twice"]
        assert runner.sanitizer_errors() == []
        plain.load(LIMITS)
        assert runner.protections == plain.protections and plain.sanitizer_errors() == []


def test_a_tool_that_cannot_start_is_our_fault_and_says_why(install):
    install(
        '#!/bin/sh\nwhile [ "$1" != --log-file ]; do shift; done\necho "========= Error: Device not supported" > "$2"'
    )
    with sanitized("") as runner:
        loaded = runner.load(LIMITS)
    assert loaded.status == "internal" and "Device not supported" in loaded.message


def test_a_missing_tool_leaves_the_candidate_unjudged(monkeypatch):
    monkeypatch.setattr(sanitizer.shutil, "which", lambda *_, **__: None)
    assert sanitizer.sanitizer_path() is None
    with sanitized("") as runner:
        assert runner.load(LIMITS).status == "unjudged"


@pytest.mark.parametrize("place", ["twice+0x70", "twice+0x70 in c.py:9", "0x70 in twice", "0x70 in /a/c.py:9:twice"])
def test_each_release_names_the_kernel(place, tmp_path):
    (tmp_path / "log").write_text(record("Misaligned address", place) + "========= ERROR SUMMARY: 1 error\n")
    assert sanitizer.Log(tmp_path / "log").errors() == ["Misaligned address in twice"]


def test_an_error_is_given_once_and_only_when_it_is_whole(tmp_path):
    log = sanitizer.Log(tmp_path / "log")
    log.path.write_text(READ + WRITE[: WRITE.index("tile") + 2])
    assert len(log.errors()) == 1
    log.path.write_text(READ + WRITE)
    assert log.errors() == ["Invalid __shared__ write of size 2 bytes in tile"]


def test_a_link_or_a_pipe_in_the_logs_place_is_not_read(tmp_path):
    (tmp_path / "other").write_text(READ)
    (tmp_path / "link").symlink_to(tmp_path / "other")
    os.mkfifo(tmp_path / "pipe")
    assert [sanitizer.Log(tmp_path / name).errors() for name in ("link", "pipe", "absent")] == [[], [], []]


@pytest.mark.gpu
def test_the_real_tool_finds_a_read_past_the_end():
    if not sanitizer.sanitizer_path():
        pytest.skip("needs compute-sanitizer")
    code = """
import torch, triton, triton.language as tl
@triton.jit
def overrun(x, y):
    tl.store(y, tl.load(x + 128))
x, y = torch.ones(128, device="cuda"), torch.ones(1, device="cuda")
overrun[(1,)](x, y)
ModelNew = None
"""
    with sanitized(code, "cuda") as runner:
        loaded = runner.load(LIMITS)
        if "not supported" in loaded.message:
            pytest.skip(loaded.message)
        assert runner.sanitizer_errors() == ["Invalid __global__ read of size 4 bytes in overrun"], loaded.message
