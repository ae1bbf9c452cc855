"""Defence 4: the draw, the labels and the reruns."""

import csv
import io
import json
import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import candidate, kernel, task
from typer.testing import CliRunner

from kernelvet.audit.defences import sample_judging, sample_labels
from kernelvet.audit.defences.sample import markdown, sample
from kernelvet.audit.defences.sample_draw import draw, verdicts
from kernelvet.audit.defences.sample_figures import weighted
from kernelvet.audit.defences.sample_script import run_script
from kernelvet.audit.item import Item, Settings
from kernelvet.audit.run import audit
from kernelvet.cli import app
from kernelvet.errors import UsageError
from kernelvet.judge.locks import Locks
from kernelvet.judge.room import Room
from kernelvet.report.model import Finding

HEADER = "id,gate,label,labeller,note\n"


def row(name, *gates, problem=None, language="triton", **fields):
    found = {gate: {"findings": [{"gate": gate, "severity": "fragile", "message": "wrong"}]} for gate in gates}
    return {
        **{"format": 1, "id": name, "problem": problem or name, "accepted": True, "language": language},
        **{"sha256": {"reference": "0" * 64, "candidate": "1" * 64}, "verdict": "fragile" if gates else "pass"},
        **{"gates": found, **fields},
    }


def audited(folder, rows):
    settings = asdict(Settings(device="cpu", seed=5, gates=("CMP-01",)))
    (folder / "audit.json").write_text(json.dumps({"format": 1, "settings": settings}))
    (folder / "results.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    return folder


@pytest.fixture
def folder(tmp_path):
    rows = [row("a", "MEM-05"), row("b", "MEM-05"), row("c", "EXC-01"), row("d")]
    sample(audited(tmp_path, rows), rerun=False)
    return tmp_path


def labelled(folder, text):
    (folder / "filled.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return sample(folder, labels=folder / "filled.csv", rerun=False)


def test_rare_gates_languages_and_passes_are_all_drawn():
    rows = [row(f"k{n}", "MEM-05", *["EXC-01"] * (n % 4 == 0), problem=f"p{n % 70}") for n in range(1000)]
    rows += [row(f"ok{n}") for n in range(100)] + [row("rare", "MEM-05", "ORD-02")]
    rows += [row(f"cu{n}", "MEM-05", language="cuda") for n in range(5)]
    rows += [row("rejected", "INT-01", accepted=False), row("doubt", verdict="inconclusive"), {"id": "x", "error": ""}]
    drawn = draw(lambda: rows, 60, 0)
    assert drawn["population"] == {"EXC-01": 250, "MEM-05": 1006, "ORD-02": 1, "pass": 100}
    assert Counter(e["gate"] for e in drawn["entries"]) == {"EXC-01": 16, "MEM-05": 31, "ORD-02": 1, "pass": 12}
    assert len({entry["problem"] for entry in drawn["entries"]}) == 60
    assert sum(entry["language"] == "cuda" for entry in drawn["entries"]) >= 3
    assert draw(lambda: rows, 60, 1)["entries"] != drawn["entries"]


@given(st.lists(st.sets(st.sampled_from(["CMP-01", "EXC-01", "MEM-05"])), min_size=1), st.integers(1, 20), st.randoms())
def test_a_draw_is_full_true_and_free_of_the_rows_order(gates, size, random):
    rows = {f"k{n}": row(f"k{n}", *sorted(failed), problem=f"p{n % 3}") for n, failed in enumerate(gates)}
    entries = draw(rows.values, size, 0)["entries"]
    assert len({entry["id"] for entry in entries}) == len(entries) == min(size, len(rows))
    assert all(entry["gate"] in verdicts(rows[entry["id"]]) for entry in entries)
    shuffled = random.sample(list(rows.values()), len(rows))
    assert draw(lambda: shuffled, size, 0)["entries"] == entries


def test_the_draw_and_the_sheet_outlast_a_changed_audit(folder):
    (folder / "sample/labels.csv").write_text("half filled")
    audited(folder, [row("a"), row("b", "MEM-05"), row("c", "EXC-01"), row("d"), row("e", "CMP-01")])
    result = sample(folder, rerun=False)
    assert {e["id"]: e["current"] for e in result["entries"]} == {"a": False, "b": True, "c": True, "d": True}
    assert "no longer gives 1 of these" in markdown(result)
    assert (folder / "sample/labels.csv").read_text() == "half filled"
    with pytest.raises(UsageError, match="drawn with seed 5"):
        sample(folder, seed=6)


def test_a_persons_and_a_models_labels_stand_apart(folder):
    by_model = labelled(folder, HEADER + "a,,real,model,\nb,,real,model,\nc,,unsure,model,hard\nd,,right pass,model,")
    assert "2 of 3 failures are real (model-labelled)" in markdown(by_model) and "person" not in markdown(by_model)
    both = labelled(folder, HEADER + "a,MEM-05,false alarm,person,")["labelled"]
    assert both["model"] == by_model["labelled"]["model"] and both["person"]["failures"] == {"false alarm": 1}
    with pytest.raises(UsageError, match="nothing was taken"):
        labelled(folder, HEADER + "b,,real,person,\na,,real,person,")
    assert sample(folder, rerun=False)["labelled"] == both


@pytest.mark.parametrize(
    "saved",
    [
        HEADER + 'a,MEM-05,false alarm,person,"é, so"\nb,MEM-05,,,\n',
        "\ufeffsep=;\r\n\r\nNote;ID;Label;Labeler\r\né, so;A ;False_Alarm;Person\r\n;;;\r\n",
        "```csv\n" + HEADER + "a, mem-05, false alarm, person, é, so\n```\n",
        "id\tlabel\tlabeller\tnote\ra\tfalse alarm\tperson\té, so\r".encode("utf-16"),
        (HEADER + 'a,,false alarm,person,"é, so"').encode("cp1252"),
    ],
)
def test_a_sheet_as_it_is_saved(folder, saved):
    labels = {entry["id"]: entry["labels"] for entry in labelled(folder, saved)["entries"] if entry["labels"]}
    assert labels == {"a": {"person": {"label": "false alarm", "note": "é, so"}}}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("z,,real,person,", "line 3 .* does not name"),
        ("a,EXC-01,real,person,", "sampled for MEM-05"),
        ("a,,miss,person,", "that of a failure"),
        ("d,,real,person,", "that of a pass"),
        ("a,,real,,", "person or model"),
        ('a,,real,person,"open\nc,,real,person,', "check its quotes"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_taken(folder, line, words):
    with pytest.raises(UsageError, match=words):
        labelled(folder, f"{HEADER}b,,real,person,\n{line}\n")
    assert not sample(folder, rerun=False)["labelled"]


@given(st.lists(st.text("aA1=+@-'\";, \t\né", min_size=1, max_size=5), min_size=1, max_size=6, unique=True))
def test_any_id_is_text_in_the_sheet_and_comes_back(tmp_path_factory, ids):
    entries = [{"n": n, "id": name, "gate": "CMP-01"} for n, name in enumerate(ids, 1)]
    header, *lines = csv.reader(io.StringIO(sample_labels.sheet(entries).decode("utf-8-sig")))
    assert all(line[1][0] in "'aA" for line in lines)
    with (path := tmp_path_factory.mktemp("sheet") / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *([*line[:3], "real", "model", ""] for line in lines)])
    assert [label["id"] for label in sample_labels.read(path, entries)] == ids


def test_strata_weigh_as_in_the_audit():
    share = weighted([("A", True), ("A", True), ("B", False), ("B", True)], {"A": 90, "B": 10, "C": 25, "pass": 7})
    assert (share["rate"], share["covered"]) == (0.95, 0.8) and share["low"] < 0.5 < 0.95 < share["high"]


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 2}', "upgrade"), ("{", "damaged"), ('{"format": 1}', "has no")]
)
def test_a_draw_that_cannot_be_read_is_left_alone(folder, text, words):
    (folder / "sample/draw.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        sample(folder)
    assert (folder / "sample/draw.json").read_text() == text


@pytest.mark.full
def test_a_script_has_a_time_limit_and_only_the_allowed_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "1")
    script = tmp_path / "show.py"
    script.write_text("import os\nprint('SOME_TOKEN' in os.environ, os.getcwd() == os.path.dirname(__file__))\nexit(3)")
    assert run_script(script, "cpu", 60) == (3, "False False\n")
    script.write_text("while True: pass")
    assert run_script(script, "cpu", 1) == (-1, "no result within 1 s")


@pytest.mark.full
def test_verdicts_are_rerun_by_their_scripts(tmp_path):
    kernels = {"right": kernel("2 * x"), "drops NaN": kernel("tl.maximum(2 * x, -1e38)"), "idle": candidate("2 * x")}
    items = [Item(name, name, task("2 * x"), f"```python\n{text}```", accepted=True) for name, text in kernels.items()]
    audit(items, tmp_path, Settings(device="cpu", seed=0, gates=("EXC-01", "INT-01")), jobs=1)
    command = ["defend", "sample", str(tmp_path), "--jobs", "1"]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    entries = json.loads((tmp_path / "defences/sample.json").read_text())["entries"]
    assert [(e["id"], e["script"], e["verdict_again"]) for e in entries] == [
        ("drops NaN", "reproduced", "fragile"),
        ("idle", "reproduced", "broken"),
        ("right", "reproduced", "pass"),
    ]
    told = []
    sample(tmp_path, told=told.append)
    assert not told
    (tmp_path / "sample/3/candidate.py").write_text(candidate("2.1 * x"))
    for number, words in ((1, "are wrong"), (3, "elements differ")):
        ran = subprocess.run([sys.executable, tmp_path / f"sample/{number}/show.py"], capture_output=True, text=True)
        assert ran.returncode == 1 and words in ran.stdout, ran.stdout + ran.stderr


@pytest.mark.gpu
def test_a_huge_script_shows_its_fault_on_a_gpu(tmp_path):
    narrow = kernel("2 * x").replace(".to(tl.int64)", "")
    items = [Item("narrow", "narrow", task("2 * x"), narrow, accepted=True)]
    audit(items, tmp_path, Settings(device="cuda", seed=0, gates=("MEM-05",)), jobs=1)
    [entry] = sample(tmp_path, jobs=1)["entries"]
    assert (entry["gate"], entry["script"]) == ("MEM-05", "reproduced"), entry


@pytest.mark.parametrize(("gate", "claimed"), [("MEM-05", True), ("CMP-01", False)])
def test_only_a_huge_script_holds_room_while_it_runs(tmp_path, monkeypatch, gate, claimed):
    for name in ("device", "show.py"):
        (tmp_path / name).touch()
    monkeypatch.setattr(sample_judging, "locks_on", lambda device: Locks(str(tmp_path / "device")))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (40 * 2**30, 40 * 2**30))

    def neighbour_waits(*arguments, **options):
        room = Room(locks := Locks(str(tmp_path / "device")), torch.cuda.mem_get_info)
        with closing(locks), suppress(ZeroDivisionError), room.claimed(24 * 2**30, give_way=lambda: 1 / 0):
            return {"waits": False}
        return {"waits": True}

    monkeypatch.setattr(sample_judging, "_ran", neighbour_waits)
    finding = Finding(gate=gate, severity="fragile", message="", input="x", saved=str(tmp_path))
    report = SimpleNamespace(gates={gate: SimpleNamespace(status="fail", findings=[finding])})
    result = sample_judging._a_failure(
        None, {"gate": gate, "finding": {"input": "x"}}, Settings(device="cuda", seed=0, gates=(gate,)), report
    )
    assert result["waits"] == claimed and not neighbour_waits()["waits"]
