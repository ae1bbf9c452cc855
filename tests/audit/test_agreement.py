import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelvet.audit.defences.agreement import compute, markdown
from kernelvet.cli.defend_agreement import agreement
from kernelvet.errors import UsageError

FAR = "the largest error is 0.001 times the tolerance"
ALL = "5 of 5 trials differ, by up to 0.3"


def row(ours, theirs, said=FAR, heard=ALL, name="k", tolerance="1e-4", found=None):
    mine, other = {"status": ours, "reason": said}, {"status": theirs, "reason": heard if theirs != "pass" else None}
    standard = {"parts": {"1e-2": {"status": "pass", "reason": None}, "1e-4": mine}}
    judgements = {"standard": standard, "kernelbench": other | {"parts": {tolerance: other} if tolerance else {}}}
    gates = {gate: {"findings": [{"message": message}]} for gate, message in (found or {}).items()}
    return {"format": 1, "id": name, "problem": name, "gates": gates, "judgements": judgements}


@given(st.lists(st.tuples(*[st.sampled_from(["pass", "fail", "skipped"])] * 2)))
def test_every_judged_kernel_is_counted_once(pairs):
    result = compute([*(row(*pair, name=str(n)) for n, pair in enumerate(pairs)), {"id": "bad", "error": "unread"}])
    counts = result["counts"]
    assert counts["only_ours_accepts"] == pairs.count(("pass", "fail"))
    assert counts["only_kernelbench_accepts"] == pairs.count(("fail", "pass"))
    assert sum(counts.values()) == result["compared"] == len(pairs) - sum(result["left_out"].values())
    assert result["agreement"]["count"] == pairs.count(("pass", "pass")) + pairs.count(("fail", "fail"))
    assert len(result["disagreements"]) == result["compared"] - result["agreement"]["count"]
    assert markdown(json.loads(json.dumps(result))) == markdown(result)


@pytest.mark.parametrize(("tolerance", "agreeing"), [("1e-2", 1), ("1e-4", 0)])
def test_the_tolerance_is_kernelbenchs(tolerance, agreeing):
    assert compute([row("fail", "pass", tolerance=tolerance)])["agreement"]["count"] == agreeing


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "unexplained"),
        ({"said": "the largest error is 0.9 times the tolerance"}, "near the tolerance"),
        ({"said": "the largest error is 0.9 times the tolerance", "heard": "KeyError: 3"}, "unexplained"),
        ({"heard": "1 of 5 trials differ, by up to 0.3"}, "some draws"),
        ({"heard": "AttributeError: 'tuple' object has no attribute 'shape'"}, "several outputs"),
        ({"heard": "RuntimeError: expected scalar type Long but found Float"}, "casts"),
        ({"found": {"ORD-02": "calls 1 and 2 on the same input differ"}}, "bits vary"),
        ({"found": {"CMP-03": "this autotune config may be at fault"}}, "autotuner"),
        ({"found": {"MEM-02": "writes outside y"}, "heard": "crashes", "tolerance": None}, "outside"),
        ({"found": {"EXC-01": "hides a NaN"}}, "unexplained"),
    ],
)
def test_an_explanation_needs_evidence(changes, words):
    assert words in compute([row("pass", "fail", **changes)])["disagreements"][0]["explanation"]


def test_the_command_stores_and_prints(tmp_path, capsys):
    rows = [row("pass", "pass"), row("pass", "fail", name="<b>\x1b[31m|")]
    (tmp_path / "results.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    agreement(tmp_path)
    printed = capsys.readouterr().out
    assert "1 of 2 kernels" in printed and "\\<b\\>" in printed and "\x1b" not in printed
    assert json.loads((tmp_path / "defences" / "agreement.json").read_text()) == compute(rows)


@pytest.mark.parametrize(
    ("only", "words"),
    [
        (row("pass", "pass") | {"judgements": {}}, "--profile kernelbench"),
        (row("pass", "skipped", heard="KernelBench is not installed"), "not installed"),
    ],
)
def test_the_command_says_why_nothing_can_be_compared(tmp_path, only, words):
    (tmp_path / "results.jsonl").write_text(json.dumps(only) + "\n")
    with pytest.raises(UsageError, match=words):
        agreement(tmp_path)
    assert not (tmp_path / "defences").exists()
