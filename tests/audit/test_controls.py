"""Defence 1."""

import json
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import kernelvet
from kernelvet.audit.defences import controls as defence
from kernelvet.audit.defences.controls import CONTROLS, Control
from kernelvet.audit.item import Settings
from kernelvet.cli import app
from kernelvet.source import Source

OURS = Control("ours", "gelu")
FINDING = {"gate": "EXC-01", "severity": "fragile", "message": "drops NaN", "input": "x"}


def row(name, verdict, accepted=False, standard="fail", findings=()):
    return {
        **{"format": 1, "id": name, "problem": name, "accepted": accepted, "verdict": verdict, "reason": None},
        "gates": {"EXC-01": {"findings": list(findings)}},
        "judgements": {"standard": {"status": standard, "reason": None}},
    }


def audited(folder, rows, gates=("CMP-01",)):
    settings = asdict(Settings(device="cpu", seed=5, gates=gates))
    (folder / "audit.json").write_text(json.dumps({"format": 1, "settings": settings}))
    (folder / "results.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    return folder


def test_every_control_is_a_pair_and_enough_need_no_gpu():
    for control in CONTROLS:
        item = control.item()
        assert Source("", item.reference).defines("Model") and Source("", item.candidate).defines("ModelNew")
    assert len({control.id for control in CONTROLS}) == len(CONTROLS) >= 12
    assert {control.origin for control in CONTROLS if control.obstacle("cpu")} == {"inductor", "liger"}
    assert sum(not control.obstacle("cpu") for control in CONTROLS) >= defence.FEWEST


@pytest.mark.parametrize(
    ("rows", "status"),
    [
        ([row("a", "pass", findings=[FINDING | {"severity": "note"}]), row("a", "pass")], "pass"),
        ([row("a", "pass"), row("a", "fragile", findings=[FINDING])], "fail"),
        ([None, row("a", "fragile", findings=[FINDING])], "fail"),
        ([row("a", "pass"), None], "inconclusive"),
        ([row("a", "inconclusive")], "inconclusive"),
        ([{"error": "the reference fails"}], "inconclusive"),
    ],
)
def test_a_control_passes_only_if_each_audit_passed_it(rows, status):
    assert defence.outcome(OURS, rows, "cpu")["status"] == status


@given(st.lists(st.sampled_from(["pass"] * 6 + ["skipped", "inconclusive", "fail"]), max_size=16))
def test_the_defence_holds_only_on_seven_passes_and_nothing_worse(statuses):
    holds = statuses.count("pass") >= 7 and set(statuses) <= {"pass", "skipped"}
    assert (defence.status(statuses) == "pass") == holds
    assert (defence.status(statuses) == "fail") == ("fail" in statuses)


def test_negative_controls(tmp_path):
    rows = [row("a", "broken"), row("b", "fragile"), row("c", "pass", standard="pass"), row("d", "inconclusive")]
    rows += [
        row("e", "broken", True),
        row("f", "broken", None),
        {"format": 1, "id": "g", "accepted": False, "error": ""},
    ]
    negative = defence.negative_controls(audited(tmp_path, rows))
    assert (negative["failed"]["count"], negative["failed"]["total"], negative["errors"]) == (2, 4, 1)
    assert [(other["id"], other["standard"]) for other in negative["others"]] == [("c", "pass"), ("d", "fail")]


def test_text_stays_text(tmp_path):
    negative = defence.negative_controls(audited(tmp_path, [row("a|b\n<i>\x1b[0m", "pass")]))
    result = {"device": "cpu", "seed": 0, "liger_version": None, "positive": [], "negative": negative}
    assert r"| a\|b \<i\> \[0m | pass |" in defence.markdown(result)


@pytest.mark.full
def test_a_failing_control_is_shown_and_exits_1(tmp_path, monkeypatch):
    text = defence._text
    unused = "return nn.functional.gelu(x)"  # right, but its kernel's result is thrown away
    monkeypatch.setattr(defence, "_text", lambda *name: text(*name).replace("return y", unused))
    monkeypatch.setattr(defence, "CONTROLS", (OURS, Control("pytorch", "gelu"), Control("liger", "softmax")))
    folder = audited(tmp_path, [row("a", "broken")], ("CMP-01", "INT-01"))
    ran = CliRunner().invoke(app, ["defend", "controls", str(folder), "--jobs", "1"], catch_exceptions=False)
    stored = json.loads((folder / "defences/controls.json").read_text())
    assert [control["status"] for control in stored["positive"]] == ["fail", "pass", "skipped"]
    assert ran.exit_code == 1 and "| ours/gelu | fail | INT-01: " in ran.stdout and "we fail 1 of 1" in ran.stdout


@pytest.mark.full
@pytest.mark.parametrize("control", [c for c in CONTROLS if not c.obstacle("cpu")], ids=lambda control: control.id)
def test_the_controls_pass_on_a_cpu(control):
    item = control.item()
    report = kernelvet.check(
        item.reference, item.candidate, device="cpu", seed=1, allow_torch=not control.has_own_kernel
    )
    assert report.verdict == "pass", str(report)
