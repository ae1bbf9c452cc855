"""The command `gatedscan selftest`."""

import json
import sys
from pathlib import Path

import pytest
import torch
from native_support import EMULATED_TRIALS, needs_gluon
from typer.testing import CliRunner

from gatedscan import cli
from gatedscan.selftest import process, report


@pytest.fixture
def selftest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(cli.app, ["selftest", *arguments], catch_exceptions=False)


@pytest.fixture
def pretended_gpu(monkeypatch):
    monkeypatch.setattr(cli.selftest, "_DEVICE", "cpu")
    monkeypatch.setattr(report, "obstacle", lambda device: None)
    monkeypatch.setattr(report, "_machine", lambda device: {"gpu": "a stand-in"})


def written():
    return json.loads(Path("gatedscan-selftest.json").read_text())


def test_without_a_gpu_it_says_so_and_writes_nothing(selftest, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    ended = selftest()
    assert (ended.exit_code, ended.stderr) == (
        2,
        "gatedscan: the native backward needs a CUDA GPU, and torch finds none\n",
    )
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--out", "no/such/folder.json"], "cannot write"), (["--out", "."], "cannot write")]
    + [(["--time-limit", limit], "positive number") for limit in ("0", "-1", "nan", "inf")],
)
def test_bad_arguments_are_refused_before_any_work(arguments, cause, selftest, pretended_gpu, monkeypatch):
    monkeypatch.setattr(process, "run", None)
    ended = selftest(*arguments)
    assert ended.exit_code == 2 and cause in ended.stderr


@needs_gluon
def test_a_member_that_fails_is_reported_and_the_others_are_still_timed(selftest, pretended_gpu, monkeypatch):
    def run(trial, case, time_limit):
        fine = {"errors": {"dq": 1e-3}} if trial == "check" else {"native_ms": 1, "portable_ms": 2}
        return {"fault": "it hung"} if case[:2] == ("kda", 64) else {"fault": None, **fine}

    monkeypatch.setattr(process, "run", run)
    ended, found = selftest(), written()
    assert ended.exit_code == 1 and "FAILED: it hung" in ended.stdout
    assert (found["format"], found["passed"], len(found["checks"])) == (1, False, 16)
    assert [row["member"] for row in found["times"]] == [name for name in report.MEMBERS if name != "kda"]


@pytest.mark.full
@needs_gluon
def test_the_whole_command_with_the_emulator_for_a_gpu(selftest, pretended_gpu, monkeypatch):
    monkeypatch.setattr(process, "_COMMAND", [sys.executable, "-c", EMULATED_TRIALS.format(edit=None)])
    monkeypatch.setattr(report, "MEMBERS", ["gated_delta_rule"])
    monkeypatch.setattr(report, "_SHAPES", [(128, 64)])
    ended, found = selftest(), written()
    assert ended.exit_code == 0 and found["passed"], ended.stdout
    assert set(found["checks"][0]["errors"]) == {"output", "dq", "dk", "dv", "dg", "db", "dstate"}
    assert 0 < found["checks"][0]["portable_errors"]["output"] < 5e-3
    assert (found["times"][0]["native_ms"], found["times"][0]["portable_ms"]) == (1, 2)
