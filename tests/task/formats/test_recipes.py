import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from formats_support import FLASHINFER, GPUMODE, SUBMISSION, gravest, problem, submission
from support import DEVICES, ROOT, check

from kernelvet import cli
from kernelvet.replaying import replay

RECIPES = re.findall(r"^kernelvet check .*", (ROOT / "docs" / "formats.md").read_text(), re.MULTILINE)


@pytest.fixture
def run(capfd, monkeypatch):
    def command(line):
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", [*shlex.split(line), "--json"])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, json.loads(capfd.readouterr().out)

    return command


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("number", [0, 1])
def test_the_recipes_pass(run, number, device):
    status, report = run(f"{RECIPES[number]} --seed 0 --device {device}")
    assert (status, report["verdict"], report["coverage"]) == (0, "pass", 1)


def test_a_finding_replays_from_its_command(run, tmp_path):
    wrong = tmp_path / "wrong one.json"
    wrong.write_text((FLASHINFER / "solution.json").read_text().replace("len(x),", "len(x) - 1,"))
    report = check(FLASHINFER / "definition.json", wrong, workload=FLASHINFER / "workloads.jsonl", gates="MEM-03")
    finding = gravest(report, "MEM-03")
    status, again = run(finding.replay)
    assert (status, again["gates"]["MEM-03"]["findings"][0]["message"]) == (1, finding.message)


@pytest.mark.parametrize("example", [GPUMODE, pytest.param(FLASHINFER, marks=pytest.mark.full)], ids=lambda p: p.name)
def test_a_saved_counterexample_fails_until_the_candidate_is_mended(tmp_path, example):
    if example == GPUMODE:
        right, wrong = GPUMODE / "submission.py", SUBMISSION.replace("2 * x + y", "2 * x - y")
        report = check(problem(tmp_path / "task"), wrong, gates="CMP-01", save=tmp_path / "saved", shrink=0.5)
        (tmp_path / "task" / "reference.py").unlink()
    else:
        right = FLASHINFER / "solution.json"
        wrong, options = right.read_text().replace("* gain", "+ gain"), {"workload": FLASHINFER / "workloads.jsonl"}
        report = check(FLASHINFER / "definition.json", wrong, gates="CMP-01", save=tmp_path / "saved", **options)
    folder = tmp_path / "saved" / "CMP-01"
    assert report.verdict == "broken"
    assert [replay(folder, other, "cpu")[0].result for other in (None, right)] == ["fails", "passes"]
    shown = subprocess.run([sys.executable, Path(folder, "show.py")], capture_output=True, text=True, check=False)
    assert (shown.returncode, "Traceback" in shown.stderr) == (1, False)


@pytest.mark.full
def test_a_submission_is_timed_on_the_costliest_case(tmp_path):
    right = submission("x, y, out = data\nreturn torch.add(y, x, alpha=2, out=out)")
    report = check(problem(tmp_path), right, gates="CMP-01", time=True)
    assert (report.verdict, report.timing.reason) == ("pass", None)
    assert "The task's own sizes are size = 4096." in report.remarks[0]
