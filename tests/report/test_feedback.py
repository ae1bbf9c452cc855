from hypothesis import given
from hypothesis import strategies as st
from report_support import fault, row
from support import check, kernel, task

from kernelvet.report.feedback import MOST_CHARACTERS
from kernelvet.report.model import from_dict

SEED = 271828182845904


def feedback(*faults, **more):
    return from_dict(row("k", *faults, **more) | {"seed": SEED}).feedback()


def test_a_failure_has_its_input_cause_and_values_but_no_seed_file_or_command(tmp_path):
    (tmp_path / "task.py").write_text(task("x.relu()"))
    (tmp_path / "mine.py").write_text(kernel("tl.where(x > 0, x, 0.0)"))
    report = check(tmp_path / "task.py", tmp_path / "mine.py", gates="EXC-01", seed=SEED, save=tmp_path / "s", shrink=0)
    text = report.feedback()
    assert all(words in text for words in ("fragile", "float32[8, 64]", "drops the NaN", "got 0, expected nan"))
    assert all(words in str(report) and words not in text for words in (str(SEED), str(tmp_path), "kernelvet"))
    (tmp_path / "mine.py").write_text("class Model: ...")
    unbuilt = check(tmp_path / "task.py", tmp_path / "mine.py")
    assert unbuilt.feedback() == "The kernel does not build.\nyour code defines no ModelNew"


def test_paths_go_and_arithmetic_stays():
    message = "File '/tmp/kernelvet-1/a.cu', ~/.cache/b.so: n / 2 or (a)/b/c, and/or 1/3"
    assert "File '<path>', <path>: n / 2 or (a)/b/c, and/or 1/3" in feedback(fault("CMP-01", message=message))


def test_the_gravest_three_are_shown_and_the_rest_counted():
    faults = [fault(gate, message=f"fails {gate}") for gate in ("CMP-01", "CMP-03", "EXC-01", "MEM-04")]
    lines = feedback(*faults, fault("MEM-05", severity="broken", message="crashes")).splitlines()
    assert lines[1:] == ["- crashes.", "- fails CMP-01.", "- fails CMP-03.", "It fails 2 more checks."]


@given(st.text(), st.integers(0, 3000))
def test_whatever_a_candidate_says_the_text_is_short_and_holds_no_seed(said, padding):
    message = f"{'x' * padding} {SEED} /home/me/secret.py {said}"
    faults = [fault(gate, message=gate + message, cause=message) for gate in ("CMP-01", "CMP-03", "EXC-01", "MEM-04")]
    for text in (feedback(*faults), feedback(doubt=message)):
        assert len(text) <= MOST_CHARACTERS and len(text.splitlines()) <= 5
        assert str(SEED)[:6] not in text and "/home/me" not in text and text.replace("\n", "").isprintable()
