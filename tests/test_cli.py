import json
import os
import shlex
import subprocess
import sys

import pytest
from support import ROOT, candidate, kernel, task

from kernelvet import cli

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
