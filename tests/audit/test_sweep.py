import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_support import GATES, audit, error, fault, row

from kernelvet.audit.defences import sweep
from kernelvet.audit.reporting.summary import Tally
from kernelvet.cli.defend_sweep import sweep as command
from kernelvet.errors import UsageError
from kernelvet.oracle.threshold import THRESHOLD

FAULTS = st.builds(
    fault,
    st.sampled_from(GATES),
    st.none() | st.floats(THRESHOLD, 1e4),
    st.sampled_from(["note", "fragile", "broken"]),
    st.booleans(),
)
KERNELS = st.lists(st.tuples(st.lists(FAULTS, max_size=3), st.floats(0, THRESHOLD)), min_size=1, max_size=8)


def failing(result, series):
    return [point["factor"] for point in result["points"] if point[series]["count"]]


def test_the_threshold_is_the_oracles():
    assert sweep.compute([row("a")], [])["threshold"] == THRESHOLD


@pytest.mark.parametrize(
    ("kernel", "violation", "free"),  # the last factors at which it fails
    [
        (row("exact", ratio=0.0), None, None),
        (row("passes", ratio=0.3 * THRESHOLD), 0.2, None),
        (row("passes at the threshold", ratio=THRESHOLD), 0.5, None),
        (row("rounded down to the threshold", fault("CMP-01", THRESHOLD)), 1, None),
        (row("off", fault("CMP-01", 3 * THRESHOLD), fault("CMP-03", 15 * THRESHOLD)), 10, None),
        (row("TF32", fault("CMP-01", 665.0, "note"), ratio=0.0), None, None),
        (row("wrong integers", fault("CMP-01", free=False)), 100, None),
        (row("crashes", fault("CMP-03")), 100, 100),
        (row("tolerance-free, with a ratio", fault("MEM-05", 30 * THRESHOLD, free=True)), 20, 20),
    ],
    ids=lambda value: value["id"] if isinstance(value, dict) else "",
)
def test_a_kernel_fails_until_the_threshold_passes_its_ratio(kernel, violation, free):
    result = sweep.compute([kernel], [])
    for series, last in (("violation", violation), ("tolerance_free", free)):
        assert failing(result, series) == [factor for factor in sweep.FACTORS if last and factor <= last]


@given(KERNELS)
def test_rates_fall_as_the_threshold_rises_and_are_the_reports_at_one(kernels):
    rows = [row(str(index), *faults, ratio=ratio) for index, (faults, ratio) in enumerate(kernels)]
    result, tally = sweep.compute(iter(rows), iter([])), Tally()
    for one in rows:
        tally.add(one)
    for scope, suffix in (("all_gates", ""), ("without_mem05", "_without_mem05")):
        for measure in ("violation", "tolerance_free"):
            counts = [point[measure + suffix]["count"] for point in result["points"]]
            assert counts == sorted(counts, reverse=True)
            assert sweep.actual(result)[measure + suffix] == tally.summary()["rates"][scope][measure]


def test_the_margin_lies_between_correct_controls_and_those_that_only_a_tolerance_convicts():
    rows = [
        row("accepted", fault("CMP-01", 9.0)),
        row("rejected", fault("CMP-01", 50.0), fault("CMP-03", 400.0), accepted=False),
        row("rejected, in doubt", accepted=False, doubt="no memory"),
        error("unread", "empty"),
    ]
    controls = [
        row("good", ratio=0.5),
        row("best_*case*", ratio=2.0),
        row("crashes too", fault("CMP-01", 20.0), fault("CMP-03"), accepted=False),
        row("far off", fault("CMP-01", 1e6), accepted=False),
        row("missed", accepted=False),
        row("unlabelled", ratio=7.0, accepted=None),
    ]
    result = sweep.compute(rows, controls)
    assert result["margin"] == {
        "highest_correct": {"ratio": 2.0, "id": "best_*case*"},
        "lowest_faulty": {"ratio": 400.0, "id": "rejected"},
        "faulty_only_by_tolerance": 2,
    }
    now = sweep.actual(result)
    counts = {name: (now[name]["count"], now[name]["total"]) for name in ("violation", "correct", "faulty")}
    assert counts == {"violation": (1, 1), "correct": (0, 2), "faulty": (3, 4)}
    assert result["controls_left_out"] == 2
    text = sweep.markdown(result)
    assert "a factor of 200." in text
    assert "the 1 faulty control that nothing convicts" in text
    assert r"best\_\*case\*" in text


@pytest.mark.parametrize(
    ("controls", "said"),
    [
        ([], "No margin can be measured"),
        ([row("good"), row("bad", fault("CMP-01"), accepted=False)], "No margin can be measured"),
        ([row("good", fault("CMP-01", 90.0)), row("bad", fault("CMP-01", 20.0), accepted=False)], "the two overlap"),
        ([row("good", ratio=0.0), row("bad", fault("CMP-01", 20.0), accepted=False)], "Any threshold below that"),
    ],
)
def test_no_margin_is_claimed_that_the_controls_do_not_show(controls, said):
    text = sweep.markdown(sweep.compute([row("kernel")], controls))
    assert said in text
    assert "The margin is" not in text


def test_the_command_stores_and_prints_the_sweep(tmp_path, capsys):
    rows, controls = [row("kernel", fault("CMP-01", 100.0))], [row("good")]
    audit(audit(tmp_path, rows) / "controls", controls)
    command(tmp_path)
    stored = json.loads((tmp_path / "defences" / "sweep.json").read_text())
    assert stored == sweep.compute(rows, controls)
    assert stored["format"] == 1
    assert capsys.readouterr().out == sweep.markdown(stored)


def test_the_command_refuses_an_audit_without_verdicts(tmp_path):
    with pytest.raises(UsageError, match="nothing to sweep"):
        command(audit(tmp_path, [error("unread", "empty")]))
    assert not (tmp_path / "defences").exists()
