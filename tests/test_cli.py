import json
import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_support import HOSTILE, fault
from support import ROOT, candidate, kernel, task

from kernelvet import GateResult, Report, cli
from kernelvet.report.junit import as_junit

EXAMPLES = ROOT / "examples" / "softmax"


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    """Run the command in this process, in a folder that holds a task and some candidates."""
    monkeypatch.chdir(tmp_path)
    files = {
        "task.py": task("print('chatter')\nreturn 2 * x"),
        "right.py": kernel("2 * x", top="print('chatter')"),
        "wrong.py": kernel("3 * x"),
        "fragile one.py": kernel("tl.maximum(2 * x, -1e30)"),
        "syntax.py": "class ModelNew(\n",
        "empty.py": "",
        "raises.py": task("raise ValueError('no\\nway')\nreturn x"),
        "markup.py": candidate("raise ValueError('[/red] \\x1b[2J')\nreturn x"),
        "constant.py": task("x * 0"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "huge.py").open("wb") as huge:
        huge.truncate(100 * 10**6)

    def command(line):
        monkeypatch.setattr(sys, "argv", ["kernelvet", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capfd.readouterr()

    return command


def test_json_is_all_that_stdout_holds(run):
    code, out, err = run("check task.py right.py --json --seed 7 --device cpu")
    report = json.loads(out)
    assert (code, err) == (0, "")
    assert [report[key] for key in ("schema", "verdict", "device", "seed")] == [1, "pass", "cpu", 7]
    assert len(report["gates"]) == 22 and report["seconds"] > 0
    assert report["gates"]["CMP-02"]["status"] == "skipped" and report["gates"]["CMP-02"]["reason"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("task.py wrong.py --fail-on broken", 1),
        ("task.py 'fragile one.py'", 1),
        ("task.py 'fragile one.py' --fail-on broken", 0),
        ("constant.py right.py", 3),
    ],
)
def test_exit_codes(run, arguments, code):
    assert run(f"check {arguments} --gates CMP-01,EXC-01 --device cpu")[0] == code


def test_a_findings_command_replays_it(run):
    first = json.loads(run("check task.py 'fragile one.py' --json --device cpu")[1])["gates"]["EXC-01"]["findings"][0]
    assert first["tolerance_free"] and (first["got"], first["expected"]) == ("-1e+30", "nan")
    again = json.loads(run(first["replay"].removeprefix("kernelvet ") + " --json")[1])
    assert again["gates"]["EXC-01"]["findings"][0] == first


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("task.py missing.py", 2, "missing.py does not exist"),
        ("task.py .", 2, "cannot be read"),
        ("task.py huge.py", 2, "larger than the limit"),
        ("right.py task.py", 2, "swapped"),
        ("syntax.py right.py", 2, "syntax.py, line 1: syntax error"),
        ("raises.py right.py", 2, "ValueError: no"),
        ("task.py right.py --gates XYZ", 2, "no gate 'XYZ'"),
        ("task.py syntax.py", 1, "syntax.py, line 1: syntax error"),
        ("task.py task.py", 1, "task.py defines no ModelNew"),
        ("task.py empty.py", 1, "empty.py is empty"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, code, words):
    status, out, err = run(f"check {arguments} --device cpu")
    (line,) = (out + err).splitlines()
    assert status == code and words in line


def test_a_models_whole_reply_saved_on_windows_gives_the_clean_result(run, tmp_path):
    reply = f"Sure! Here's the kernel:\n\n```python\n{(tmp_path / 'wrong.py').read_text()}```\nIt's 3x faster."
    (tmp_path / "reply.md").write_bytes(reply.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, dirty = (run(f"check task.py {name} --seed 0 --device cpu --json")[1] for name in ("wrong.py", "reply.md"))
    assert json.loads(clean)["gates"] == json.loads(dirty.replace("reply.md", "wrong.py"))["gates"]


def test_the_candidates_text_is_shown_as_text(run):
    out = run("check task.py markup.py --device cpu")[1]
    assert "[/red]" in out and "\x1b" not in out


def test_explain(run):
    code, out, _ = run("explain prc-02")
    assert code == 0 and out.startswith("# PRC-02: accumulate in fp32")
    assert run("explain nothing")[0] == 2


@pytest.mark.full
def test_the_demo_from_a_cold_start():
    def demo(name):
        command = [sys.executable, "-m", "kernelvet", "check", "reference.py", name, "--seed", "0", "--device", "cpu"]
        return subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, check=False)

    assert demo("correct.py").returncode == 0
    wrong = demo("plausible.py")
    assert (wrong.returncode, wrong.stderr) == (1, "")
    assert wrong.stdout.partition(", by up to")[0] in (ROOT / "README.md").read_text()


def test_a_report_prints_in_an_ascii_locale(tmp_path):
    (tmp_path / "contract.toml").write_text('[waive]\nEXC-02 = "naïve"', encoding="utf-8")
    command = [sys.executable, "-m", "kernelvet", "check", "reference.py", "correct.py", "--gates", "ORD-03"]
    command += ["--contract", tmp_path / "contract.toml"]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and rb"na\xefve" in done.stdout


def cases_of(path):
    suite = ElementTree.parse(path).find("testsuite")
    cases = {case.get("name").split()[0]: [part.tag for part in case] for case in suite.iter("testcase")}
    assert int(suite.get("tests")) == len(cases)
    assert int(suite.get("failures")) == sum("failure" in tags for tags in cases.values())
    return cases


def test_junit_agrees_with_the_exit_status(run):
    line = "check task.py 'fragile one.py' --device cpu --gates CMP-01,CMP-02,EXC-01 --junit out/report.xml"
    assert run(line)[0] == 1
    assert cases_of("out/report.xml") == {"CMP-01": [], "CMP-02": ["skipped"], "EXC-01": ["failure"], "the": []}
    assert "replay" in ElementTree.parse("out/report.xml").find(".//failure").text
    assert run(f"{line} --fail-on broken")[0] == 0
    assert cases_of("out/report.xml")["EXC-01"] == ["system-out"]
    assert run("check constant.py right.py --device cpu --junit out/report.xml")[0] == 3
    assert cases_of("out/report.xml")["the"] == ["error"]


def test_a_check_that_ends_early_leaves_no_older_junit_pass(run, tmp_path):
    (tmp_path / "report.xml").write_text("<testsuites/>")
    assert run("check raises.py right.py --device cpu --junit report.xml")[0] == 2
    assert cases_of("report.xml") == {"the": ["error"]}


@pytest.mark.parametrize("name", ["right.py", "wrong.py", ".", "''", "task.py/report.xml"])
def test_junit_overwrites_no_source_and_refuses_what_is_no_file(run, tmp_path, name):
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    code, out, err = run(f"check task.py right.py --junit {name}")
    assert (code, out, err.count("\n")) == (2, "", 1) and "fault of kernelvet" not in err
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


@given(st.text(st.characters(), min_size=1))
def test_any_text_stays_text_in_junit(text):
    gates = {"CMP-01": GateResult(status="fail", version=1, findings=[fault("CMP-01", message=HOSTILE + text)])}
    names = {"reference": text, "candidate": text, "device": "cpu"}
    report = Report(verdict="fragile", seed=0, seconds=1, coverage=1, gates=gates, **names)
    assert ElementTree.fromstring(as_junit(report, ("fragile",))).find(".//failure").get("message")[:9] == "</script>"


def test_fail_fast_does_not_stop_short_of_what_fails_the_command(run):
    line = "check task.py 'fragile one.py' --device cpu --gates EXC-01,INT-03 --json --fail-fast"
    assert json.loads(run(line)[1])["gates"]["INT-03"]["status"] == "skipped"
    assert json.loads(run(f"{line} --fail-on broken")[1])["gates"]["INT-03"]["status"] == "pass"


def test_time_says_why_it_did_not(run):
    code, out, _ = run("check task.py right.py --device cpu --gates CMP-01 --time")
    assert code == 0 and "not timed: without a GPU, Triton kernels are interpreted" in out
