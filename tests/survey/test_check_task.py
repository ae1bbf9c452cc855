"""The command, as a user runs it."""

import json
import subprocess
import sys

import psutil
import pytest
from support import candidate, task

from kernelvet import cli
from kernelvet.cli.check_task import exit_code
from kernelvet.survey.files import task_files
from kernelvet.survey.isolation import isolated
from kernelvet.survey.result import Memory, Result, Settings, Survey
from kernelvet.survey.terminal import as_text

SETTINGS = Settings("cpu", 0, 60, 16, False)
BAD = {
    "syntax.py": ("class Model(\n", "line 1: syntax error"),
    "raises.py": (task("raise ValueError('no\\nway')\nreturn x"), "fails on its own inputs: ValueError: no"),
    "imports.py": (task("x", top="import absent_package"), "fails to load: ModuleNotFoundError"),
    "exits.py": (task("x", top="raise SystemExit(0)"), "fails to load: SystemExit"),
    "quits.py": (task("os._exit(0)"), "exits with 0"),
    "crashes.py": (task("os.abort()"), "ends its process: Aborted"),
    "no inputs.py": (task("x").replace("get_inputs", "inputs"), "defines no get_inputs"),
    "large.py": ("#" * 3 * 2**20, "is larger than the limit of 2 MiB"),
}


def test_bad_files_cost_only_their_own_results(tmp_path):
    files = {
        "1 meddles.py": task("print('chatter')\nreturn x * 2", top="torch.Tensor.tanh = torch.zeros_like"),
        "candidate.py": candidate("x"),
        "z/windows.py": "\ufeff" + task("x.tanh()").replace("\n", "\r\n"),
        **{name: text for name, (text, _) in BAD.items()},
    }
    (tmp_path / "z").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    command = [sys.executable, "-m", "kernelvet", "check-task", ".", "absent.py", "--json", "--device", "cpu"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(run.stdout)
    results = {result["path"].removeprefix("./"): result for result in report["tasks"]}
    assert (run.returncode, run.stderr, report["schema"]) == (2, "", 1)
    for name, (_, error) in {**BAD, "absent.py": ("", "does not exist")}.items():
        result = results.pop(name)
        assert (result["status"], result["error"][: len(error)]) == ("unusable", error)
    statuses = {name: result["status"] for name, result in results.items()}
    assert statuses == {"1 meddles.py": "sound", "candidate.py": "skipped", "z/windows.py": "sound"}


def test_a_hang_keeps_what_was_found_and_leaves_no_process(tmp_path):
    def steps():
        yield {"memory": Memory(subprocess.Popen(["sleep", "600"]).pid, 0, None)}
        while True:
            pass

    result = isolated("task.py", steps, Settings("cpu", 0, 2, 16, False))
    assert (result.status, result.error) == ("inconclusive", "not finished within the time limit of 2 s")
    try:
        child = psutil.Process(result.memory.inputs)
        psutil.wait_procs([child], timeout=2)
        assert child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_a_task_that_allocates_without_end_is_stopped():
    def steps():
        held = []
        while True:
            held.append(b"x" * 2**24)
            yield {}

    limit = psutil.Process().memory_info().rss / 2**30 + 0.1
    result = isolated("task.py", steps, Settings("cpu", 0, 60, limit, False))
    assert (result.status, result.error[:32]) == ("inconclusive", "needs more than the memory limit")


@pytest.mark.parametrize(
    ("statuses", "code"),
    [
        ({"sound", "skipped"}, 0),
        ({"sound", "weak", "inconclusive"}, 1),
        ({"degenerate"}, 1),
        ({"weak", "unusable"}, 2),
        ({"sound", "inconclusive"}, 3),
    ],
)
def test_exit_codes(statuses, code):
    assert exit_code(statuses) == code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "the folder . holds no .py file"),
        (["a.py", "--time-limit", "nan"], "--time-limit is nan; it must be a positive number"),
        (["a.py", "--device", "tpu"], "device is 'tpu'; use auto, cpu or cuda"),
    ],
)
def test_misuse_is_one_line(arguments, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["kernelvet", "check-task", *arguments])
    with pytest.raises(SystemExit) as exit:
        cli.main()
    assert (exit.value.code, *capfd.readouterr()) == (2, "", f"kernelvet: {message}\n")


def test_folders_are_read_in_order_of_number_and_each_file_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/10.py", "a/9.py", "a/notes.txt", "a/._9.py", "a/.venv/1.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(task_files(["a", "./a/10.py"]).items()) == [("a/9.py", False), ("a/10.py", True)]


def test_names_and_messages_stay_text():
    result = Result("[red]\udcff.py", stopped="unusable", error="[/red] \x1b[2J :smile:")
    text = as_text(Survey(SETTINGS, {}, [result]))
    assert "[red]\\udcff.py" in text
    assert "[/red] \\x1b[2J :smile:" in text
