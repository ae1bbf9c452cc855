"""The command `gatedscan train`."""

import errno
import json
import math
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from typer.testing import CliRunner

import kernelvet
from gatedscan import cli
from gatedscan.training import folder, trainer

SMALL = "--member GDN --device cpu --steps 6 --batch 2 --length 12 --width 16 --depth 1 --head-size 8".split()  # noqa: SIM905


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trainer, "_HELD_OUT_BATCHES", 2)
    monkeypatch.setattr(trainer, "_SAMPLE_BYTES", 4)
    return lambda *more, **how: CliRunner(**how).invoke(cli.app, ["train", *SMALL, *more], catch_exceptions=False)


@pytest.fixture
def before_step_4(monkeypatch):
    def arrange(event, step=trainer.Trainer.step):
        def eventful(self):
            if self.steps == 3:
                event(self)
            return step(self)

        monkeypatch.setattr(trainer.Trainer, "step", eventful)

    return arrange


def record(path="run"):
    return json.loads(Path(path, "record.json").read_text(), parse_constant=pytest.fail)


def test_a_run_writes_its_record_and_its_plot_and_a_second_keeps_them(train):
    ended, _ = train(), train()
    first, second = (record(f"gatedscan-runs/gated_delta_rule-text-{number}") for number in (1, 2))
    assert ended.exit_code == 0
    assert (first["format"], first["status"], first["backend"], len(first["losses"])) == (1, "finished", "pytorch", 6)
    assert [point["step"] for point in first["held_out"]] == [0, 2, 3, 4, 5, 6]
    assert first | {"tokens_per_second": 0} == second | {"tokens_per_second": 0}
    assert f"to {first['held_out'][-1]['loss']:.3f}" in ended.stdout and "step 6 of 6" in ended.stderr
    assert f"{first['tokens_per_second']:,} tokens a second" in ended.stdout
    red, _, blue = imread("gatedscan-runs/gated_delta_rule-text-1/loss.png").T[:3]
    assert (blue > red + 0.2).sum() > 500  # the curve


def test_an_earlier_run_is_not_replaced(train):
    assert train("--out", "run").exit_code == 0
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    ended = train("--out", "run", "--seed", "1")
    assert ended.exit_code == 2 and "choose another --out" in ended.output
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize(("flags", "threads"), [([], 1), (["--batch", "1024", "--width", "64", "--steps", "1"], 3)])
def test_a_tiny_run_takes_one_thread(flags, threads, train, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)
    assert train(*flags, "--out", "run").exit_code == 0
    assert json.loads(Path("run/record.json").read_text())["machine"]["threads"] == threads


def test_every_flag_reaches_the_run(train):
    flags = "--member Mamba-2 --task Recall --steps 1 --heads 3 --lr 0.5 --seed 9 --dtype bfloat16 --backend portable"
    assert train(*flags.split(), "--out", "a/b").exit_code == 0
    assert record("a/b")["options"] == {
        **{"member": "simple_gla", "task": "recall", "device": "cpu", "dtype": "bfloat16", "backend": "portable"},
        **{"steps": 1, "batch": 2, "length": 12, "width": 16, "depth": 1, "heads": 3, "head_size": 8},
        **{"learning_rate": 0.5, "seed": 9, "text": None},
    }


def test_a_file_of_any_bytes_and_any_name_stays_text(train):
    name = os.fsdecode(r"[bold]$\oops$ 文".encode() + b"\x1b[2J\xff")
    Path(name).write_bytes(b"\x1b\x00\xff\x9b" * 99)
    ended = train("--text", name, "--out", "run", charset="ascii")
    assert ended.exit_code == 0 and record()["data"] == name
    assert r"GDN on [bold]$\oops$ \u6587\x1b[2J\udcff:" in ended.stdout
    assert all(line.isprintable() for line in ended.stdout.split("\n"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--member gdn3", "no member is called 'gdn3'; choose"),
        ("--text absent", "cannot read absent: No such file"),
        ("--text empty", "empty is empty"),
        ("--text short", "short has 25 bytes; --length 12 needs at least 26"),
        ("--text .", ". is a folder"),
        ("--text pipe", "pipe is a pipe or a device"),
        ("--text short --task recall", "leave out --text"),
        ("--task recall --length 64", "a multiple of 3 up to 192"),
        ("--task recall --length 195", "a multiple of 3 up to 192"),
        *((f"--{name} 0", f"--{name} is 0") for name in ("steps", "batch", "length", "width", "depth", "heads")),
        ("--head-size 257", "--head-size is 257; it must be 1 to 256"),
        ("--seed -1", "--seed is -1"),
        (f"--steps {10**30}", "it must be 1 to 1,000,000"),
        *((f"--lr {rate}", f"--learning-rate is {rate}") for rate in ("0", "-1", "nan", "inf", "1e+30")),
        ("--batch 65536 --length 100000", "GiB of memory"),
        ("--width 16384 --heads 256 --head-size 256 --depth 256", "GiB of memory"),
        ("--device cuda", "torch finds none"),
        ("--backend native", "needs a Hopper or Blackwell GPU"),
        ("--out short", "cannot write short"),
        ("--out short/run", "cannot write short/run"),
    ],
)
def test_bad_input_is_refused_before_any_work(flags, cause, train, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(trainer.Trainer, "__init__", None)
    Path("empty").touch()
    Path("short").write_bytes(bytes(25))
    os.mkfifo("pipe")
    ended = train(*flags.split())
    assert ended.exit_code == 2 and cause in ended.stderr and ended.stderr.count("\n") == 1
    assert sorted(os.listdir()) == ["empty", "pipe", "short"]


def out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("event", "status", "code", "cause"),
    [
        (lambda _: signal.default_int_handler(signal.SIGINT, None), "interrupted", 130, ""),
        (lambda self: self.model.head.weight.data.fill_(math.nan), "diverged", 1, ": the loss is nan; try a lower"),
        (lambda _: os.truncate("text", 5), "failed", 1, ": ValueError: text no longer has 256 bytes"),
        (out_of_memory, "failed", 1, ": OutOfMemoryError: CUDA out of memory."),
    ],
)
def test_a_run_that_stops_keeps_its_steps(event, status, code, cause, train, before_step_4):
    Path("text").write_bytes(bytes(range(256)))
    before_step_4(event)
    ended = train("--text", "text", "--out", "run")
    assert ended.exit_code == code and f"gatedscan: {status} after 3 of 6 steps{cause}" in ended.stderr
    assert (record()["status"], len(record()["losses"])) == (status, 3)
    assert sorted(os.listdir("run")) == ["loss.png", "record.json"]


def test_the_record_is_saved_on_the_way_and_printed_if_the_disk_fills(train, before_step_4, monkeypatch):
    def full(path, text):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "_SAVE_SECONDS", 0)
    before_step_4(lambda _: monkeypatch.setattr(Path, "write_text", full))
    ended = train("--out", "run")
    printed = json.loads(ended.stdout.splitlines()[-1])
    assert ended.exit_code == 1 and "cannot write in run: No space left" in ended.stderr
    assert (printed["status"], len(printed["losses"])) == ("finished", 6)
    assert (record()["status"], record()["losses"]) == ("running", printed["losses"][:3])
    assert os.listdir("run") == ["record.json"]


@pytest.mark.full
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_terminal_shows_a_bar_and_a_signal_ends_the_run(sent, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gatedscan", "train", *SMALL, "--steps", "999999", "--out", tmp_path]
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "100"}, b""
    with open(ours, "rb", 0) as screen, subprocess.Popen(command, env=environment, stderr=theirs) as process:
        try:
            os.close(theirs)
            while b"loss" not in shown:
                shown += screen.read(4096)
            process.send_signal(sent)
            assert process.wait(120) == 130
        finally:
            process.kill()
    assert b"/999999" in shown
    assert record(tmp_path)["status"] == "interrupted" and record(tmp_path)["losses"]


def test_the_version_is_the_distributions():
    assert CliRunner().invoke(cli.app, ["--version"]).output == f"gatedscan {kernelvet.__version__}\n"
