"""benchmarks/training.py, as far as a CPU can take it."""

import json
import os
import subprocess
import sys
from argparse import Namespace

import pytest
from native_support import backward_passes, emulated, needs_gluon
from recurrence_support import DELTA_RULES, MEMBERS, interpreted
from support import ROOT

from gatedscan import dispatch

sys.path.append(str(ROOT / "benchmarks"))
import training
import training_report

TINY = Namespace(tiny=True, device="cpu", seed=0)
# In fla's place: its signature, which has no `backend`, and half of beta, so that it shows who was called.
PEER = """
import gatedscan

def chunk_gated_delta_rule(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens):
    return gatedscan.chunk_gated_delta_rule(q, k, v, g, beta / 2, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
"""


def row(kind, path, repeat=0, loss=2.0, accuracy=1.0, **fields):
    held_out = [{"loss": 5.0, "accuracy": 0.0}, {"loss": loss, "accuracy": accuracy}]
    found = {"status": "finished", "fault": None, "losses": [5.0], "weights_sha256": "a", "held_out": held_out}
    return (
        {"kind": kind, "member": "kda", "path": path, "repeat": repeat, "options": {"device": "cuda"}} | found | fields
    )


@pytest.mark.parametrize(
    ("later", "failures"),
    [
        (row("text", "pytorch", loss=2.019), []),
        (row("text", "fla", fault="refused"), []),
        (row("text", "pytorch", loss=2.021), ["within 1%"]),
        (row("text", "pytorch", loss=1.979), ["within 1%"]),
        (row("text", "pytorch", status="interrupted"), ["within 1%"]),
        (row("text", "native", fault="out of time"), ["within 1%", "its bits"]),
        (row("text", "native", 1, weights_sha256="b"), ["its bits"]),
        (row("text", "native", 1, losses=[5.000001]), ["its bits"]),
        (row("recall", "native", accuracy=0.98), ["recall 99%"]),
    ],
)
def test_the_verdict(later, failures, tmp_path):
    rows = [row("text", "native"), row("text", "native", 1), row("text", "pytorch"), row("recall", "native"), later]
    (tmp_path / "rows").write_text("".join(json.dumps(one) + "\n" for one in rows))
    found = list(training_report.failures(training_report.Rows(tmp_path / "rows"), "kda"))
    assert len(found) == len(failures) and all(words in line for words, line in zip(failures, found))


def test_a_gpu_is_given_every_run_that_the_verdict_needs_and_a_process_has_one_path():
    stages = training.plan(list(MEMBERS), "cuda", fla=True, timed=True)
    jobs = {job for processes in stages.values() for jobs in processes for job in jobs}
    wanted = {("text", member, path, 0) for member in MEMBERS for path in ("native", "pytorch", "fla")}
    wanted |= {("text", member, "native", 1) for member in MEMBERS}
    wanted |= {("recall", member, "native", 0) for member in DELTA_RULES}
    for kind in ("compile", "speed"):
        wanted |= {(kind, member, path, 0) for member in MEMBERS for path in ("native", "portable", "fla")}
    assert jobs == wanted
    assert all(len({job.path for job in jobs}) == 1 for processes in stages.values() for jobs in processes)


@pytest.mark.full
def test_the_pytorch_path_is_taken_where_kernels_would_serve_and_another_is_noticed(monkeypatch):
    monkeypatch.setattr(dispatch, "_last", None)
    with interpreted():
        assert training.perform(training.Job("compile", "linear_attn", "pytorch"), TINY)["backend"] == "pytorch"
        assert dispatch.last_backend() is None
    with pytest.raises(RuntimeError, match="portable was asked for"):
        training.perform(training.Job("compile", "linear_attn", "portable"), TINY)


@pytest.mark.full
@needs_gluon
def test_a_native_job_with_the_emulator_for_a_gpu(monkeypatch):
    monkeypatch.setattr(training.Options, "_check", lambda options: None)
    with emulated() as session:
        assert training.perform(training.Job("compile", "gated_delta_rule", "native"), TINY)["backend"] == "native"
    assert backward_passes(session.kernels) == training._TINY["steps"]


def benchmark(folder, *flags):
    command = [sys.executable, ROOT / "benchmarks/training.py", "--device", "cpu", "--tiny", "--members", "gdn"]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    ended = subprocess.run([*command, "--processes", "1", *flags], cwd=folder, env=environment, capture_output=True)
    rows = [json.loads(line) for line in (folder / "training.jsonl").read_text().splitlines()]
    return ended, {(one["kind"], one["path"], one["repeat"]): one for one in rows}


@pytest.mark.full
def test_the_whole_script_at_a_tiny_size(tmp_path):
    (tmp_path / "fla/ops").mkdir(parents=True)
    (tmp_path / "fla/__init__.py").write_text("__version__ = 'a stand-in'")
    (tmp_path / "fla/ops/gated_delta_rule.py").write_text(PEER)
    ended, rows = benchmark(tmp_path, "--plot", "curves.png")
    assert len(rows) == 6 and not any(one.get("fault") for one in rows.values()), ended.stdout
    assert rows["text", "fla", 0]["losses"] != rows["text", "pytorch", 0]["losses"]
    assert f"| {rows['speed', 'fla', 0]['tokens_per_second']:,} |".encode() in ended.stdout
    assert (ended.returncode, ended.stdout.count(b"FAILED")) == (1, 1) and b"recall 99%" in ended.stdout
    assert (tmp_path / "curves.png").exists()


@pytest.mark.full
def test_runs_past_the_time_limit_are_given_up_and_fail(tmp_path):
    ended, rows = benchmark(tmp_path, "--time-limit", "1e-9", "--no-fla", "--plot", "curves.png")
    assert [one["fault"] for one in rows.values()] == ["out of time"] * 4
    assert (ended.returncode, ended.stdout.count(b"FAILED"), ended.stderr) == (1, 3, b"")
