"""Real workers."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from audit import stand_in
from audit.stand_in import SETTINGS, ended, lines, until

import kernelvet
from kernelvet.audit import confinement, pool, store
from kernelvet.audit.item import Item
from kernelvet.audit.run import audit

SOFTMAX = Path(stand_in.TESTS).parent / "examples" / "softmax"


@pytest.fixture(scope="module")
def crew():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOME_TOKEN", "secret")
        made = pool.Pool(True, stand_in.NAME)
    with contextlib.closing(made):
        yield made


def judged(crew, folder, *candidates, settings=SETTINGS, paths=None):
    source = [Item(str(n), "p", "", text, paths=paths) for n, text in enumerate(candidates)]
    summary = audit(source, folder, settings, jobs=1, crew=crew)
    return sorted(lines(folder), key=lambda row: row["id"]), summary


def test_a_worker_lives_on_in_confinement(crew, tmp_path, capfd):
    (tmp_path / "pair").mkdir()
    (beside := tmp_path / "pair" / "beside.py").write_text("shown")
    (secret := tmp_path / "secret").write_text("hidden")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            "network": f"__import__('socket').create_connection({server.getsockname()}).close()",
            "files": f"open({str(beside)!r}, 'a').close()",
            "home": f"open({str(secret)!r}).close()",
            "environment": "os.environ['SOME_TOKEN']",
        }
        tried = [f"try:\n {text}\nexcept (OSError, KeyError):\n said = 'refused'" for text in attempts.values()]
        noisy = f"os.write(1, b'out'); os.write(2, b'err'); said = open({str(beside)!r}).read()"
        rows, summary = judged(crew, tmp_path / "out", *tried, noisy, paths=(str(beside),) * 2)
    for name, row in zip(attempts, rows):
        assert (row["said"] == "refused") != (name in "".join(summary.remarks).partition("(")[0])
    assert rows[-1]["said"] == "shown" and len({row["worker"] for row in rows}) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.full
def test_workers_that_die_fail_or_fall_silent_are_replaced(crew, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "GRACE_SECONDS", 0)
    kinds = ["os.kill(os.getpid(), 9)", "raise RuntimeError('poisoned')", "os.kill(os.getpid(), 19)"]
    settings = replace(SETTINGS, kernel_limit=5, timeout=0.2)
    rows, _ = judged(crew, tmp_path, *kinds, "if not alone: raise Crowded", "", settings=settings)
    endings = ["was ended by signal 9", "failed with RuntimeError: poisoned", "was silent for 6 s"]
    assert [row.get("error", "").partition("the second ")[2] for row in rows] == [*endings, "", ""]


@pytest.mark.full
@pytest.mark.parametrize("first", range(1, len(confinement.CHOICES)))
def test_a_choice_of_layers_that_costs_runners_anything_is_passed_over(tmp_path, monkeypatch, first):
    monkeypatch.setattr(confinement, "CHOICES", confinement.CHOICES[first:])
    texts = [(SOFTMAX / name).read_text() for name in ("reference.py", "correct.py")]
    summary = audit([Item("a", "p", *texts)], tmp_path, SETTINGS)
    plain = kernelvet.check(*texts, device="cpu", gates="CMP-01").to_dict()
    assert [(row["verdict"], row["protections"]) for row in lines(tmp_path)] == [("pass", plain["protections"])]
    assert summary.remarks or "landlock" in confinement.CHOICES[0]


@pytest.mark.full
def test_the_judge_still_sees_what_a_runner_takes(crew, tmp_path):
    code = """
from kernelvet.runner.process import Limits, Runner
from kernelvet.task.candidate import Candidate
from kernelvet.source import Source
said = []
for text in ("kept = b'x' * 2**30", "os.write(os.memfd_create('kept'), bytes(2**28))"):
    import kernelvet.runner.sandbox.usage as usage
    usage.MOST_STORED = 2**27
    text = f"import os, time; {text}; time.sleep(50)"
    runner = Runner(Candidate("c", Source("c", text, None), "ModelNew"), "cpu", None)
    said.append(runner.load(Limits(40, 40, 2**30)).message)
    runner.close()
"""
    memory, files = judged(crew, tmp_path, code)[0][0]["said"]
    assert "host memory" in memory and "GiB of files" in files


@contextlib.contextmanager
def started(command, temporary):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(stand_in.TESTS), *sys.path]), "TMPDIR": str(temporary)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *map(str, command)], env=variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(folder):
    return list(store.rows(folder)) if (folder / store.RESULTS).exists() else []


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_a_killed_audit_resumes_and_leaves_nothing_behind(tmp_path, number):
    (temporary := tmp_path / "tmp").mkdir()
    command = ["-m", stand_in.NAME, out := tmp_path / "out", 60, 0.2]
    with started(command, temporary) as first:
        until(lambda: len(finished(out)) >= 5)
        family = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(number)
        assert first.wait() == (-9 if number == signal.SIGKILL else 0)
    until(lambda: all(map(ended, family)))
    kept = finished(out)
    assert len(kept) < 60 and not list(temporary.glob("kernelvet-*"))
    with started(command, temporary) as second:
        assert second.communicate() == (f"None {60 - len(kept)} {len(kept)}\n", "")
    assert lines(out)[: len(kept)] == kept and len({row["id"] for row in lines(out)}) == len(lines(out)) == 60


def pairs(folder, **candidates):
    for name, text in candidates.items():
        (folder / name).mkdir(parents=True)
        shutil.copy(SOFTMAX / "reference.py", folder / name)
        (folder / name / "candidate.py").write_text(text)
    return folder


@pytest.mark.full
def test_no_runner_outlives_kill_9_and_a_second_audit_is_refused(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    source = pairs(tmp_path / "pairs", a="open('here', 'w')\nclass ModelNew: pass\nwhile True: pass")
    command = ["-m", "kernelvet", "audit", source, "--out", tmp_path / "out", "--timeout", 600]
    with started(command, temporary) as first:
        until(lambda: any("here" in files for _, _, files in os.walk(temporary)))
        with started(command, temporary) as second:
            assert "another audit" in second.communicate()[1] and second.returncode == 2
        family = psutil.Process(first.pid).children(recursive=True)
    until(lambda: all(map(ended, family)) and not list(temporary.glob("kernelvet-*")))
    assert lines(tmp_path / "out") == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.full
def test_the_command_gives_a_plain_checks_results(tmp_path, device):
    names = ("correct", "plausible")
    source = pairs(tmp_path / "pairs", **{name: (SOFTMAX / f"{name}.py").read_text() for name in names})

    def command(*options):
        with started(["-m", "kernelvet", "audit", source, "--out", tmp_path / "out", *options], tmp_path) as process:
            return "".join(process.communicate()), process.returncode

    assert command("--device", device, "--gates", "cmp-03", "--time-limit", 0.01)[1] == 3
    said, code = command()
    assert code == 0 and "Judged 2 kernels" in said and "1 pass, 1 fragile" in said
    seed = store.settings(tmp_path / "out").seed
    for row in lines(tmp_path / "out"):
        plain = kernelvet.check(row["reference"], row["candidate"], device=device, seed=seed, gates="CMP-03")
        for name in ("verdict", "protections", "gates"):
            assert row[name] == json.loads(plain.to_json())[name]
    assert "2 already judged" in command()[0]
    assert "Judged 2 kernels" in command("--profile", "Paper")[0]
    said, code = command("--seed", seed + 1)
    assert code == 2 and f"seed = {seed}" in said


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--jobs", "0"], "jobs is 0"),
        (["--time-limit", "nan"], "time limit is nan"),
        (["--timeout", "-1"], "timeout is -1"),
        (["--device", "tpu"], "device is 'tpu'"),
        (["--profile", "ours"], "no profile 'ours'"),
        (["--column", "code"], "FIELD=NAME"),
    ],
)
def test_misuse_is_named_before_anything_is_made(tmp_path, options, complaint):
    from kernelvet.cli import app

    with pytest.raises(kernelvet.UsageError, match=complaint):
        app(["audit", str(tmp_path), "--out", str(tmp_path / "out"), *options])
    assert not (tmp_path / "out").exists()
