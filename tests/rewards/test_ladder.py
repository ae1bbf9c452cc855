"""From reports, made to order, to numbers."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelvet import Finding, GateResult, Report, UsageError
from kernelvet.gates import GATES
from kernelvet.report.model import Duration, Speedup, Timing, verdict_for
from kernelvet.rewards import Ladder
from kernelvet.rewards.ladder import as_ladder, check_options, grade

GRADED = Ladder()
SOME_GATES = st.sets(st.sampled_from(list(GATES)), max_size=5)
SEVERITIES = st.dictionaries(st.sampled_from(list(GATES)), st.sampled_from(["note", "fragile", "broken"]), max_size=4)


@st.composite
def ladders(draw):
    rungs = sorted(draw(st.lists(st.sampled_from([-1, 0, 0, 0, 0.1, 0.7, 1, 3]), min_size=6, max_size=6)))
    names = ("no_build", "broken", "fragile_low", "fragile_high", "passed", "fastest")
    weights = draw(st.dictionaries(st.sampled_from(list(GATES)), st.sampled_from([0, 0.1, 9]), max_size=2))
    return Ladder(**dict(zip(names, rungs)), weights=weights, min_own_share=draw(st.sampled_from([0, 0.5])))


def report(fragile=(), severities=None, doubt=None, coverage=1.0, left=0.0, speedup=None, refuses=()):
    severities = dict.fromkeys(fragile, "fragile") | (severities or {})
    gates = {name: GateResult(status="pass", version=1, probes=4) for name in GATES}
    gates["INT-01"] = replace(gates["INT-01"], measured={"pytorch_share": left})
    for name in refuses:
        gates[name] = replace(gates[name], not_tried=[f"input {n}: the candidate refuses it" for n in range(5)])
    for name, severity in severities.items():
        findings = [Finding(gate=name, severity=severity, message="is wrong")]
        gates[name] = replace(gates[name], status="note" if severity == "note" else "fail", findings=findings)
    verdict, time = verdict_for(severities.values(), doubt), Duration(median=1, std=0, min=1, max=1, calls=9)
    timing = speedup and Timing(candidate=time, eager=Speedup(baseline=time, ratio=9, low=speedup, high=99))
    fixed = {"reference": "r", "candidate": "c", "device": "cpu", "seed": 0, "seconds": 1.0, "timing": timing}
    return Report(verdict=verdict, reason=doubt, doubt=doubt, coverage=coverage, gates=gates, **fixed)


def value(ladder=GRADED, **how):
    return grade(ladder, report(**how)).value


def test_the_presets_give_what_the_manual_says():
    outcomes = [
        {"severities": {"CMP-01": "broken"}, "coverage": None},
        {"severities": {"INT-01": "broken"}},
        {"fragile": ["CMP-03"], "speedup": 2},
        {"fragile": ["INT-02"]},
        {"severities": {"PRC-01": "note"}, "speedup": 0.99},
        {"speedup": 2},
        {"speedup": 400},
    ]
    expected = {
        "graded": [0, 0.1, 0.55, 0.55, 1, 1.5, 2],
        "speed": [0, 0.1, 1.5, 0.55, 1, 1.5, 2],
        "binary": [0, 0, 0, 0, 1, 1, 1],
    }
    for name, values in expected.items():
        assert [value(Ladder.preset(name), **how) for how in outcomes] == pytest.approx(values)


def test_a_rare_fault_costs_less_than_a_common_one_and_two_cost_more():
    values = [value(fragile=gates) for gates in (["MEM-05"], ["MEM-04"], ["CMP-03"], ["CMP-03", "MEM-05"], GATES)]
    assert GRADED.fragile_high > values[0] > values[1] > values[2] > values[3] > values[4] > GRADED.fragile_low


@given(ladders(), SOME_GATES, SOME_GATES, st.floats(0, 1), st.floats(0, 1), st.floats(0.1, 50))
def test_another_fault_never_pays(ladder, some, more, coverage, left, speedup):
    how = {"coverage": coverage, "left": left, "speedup": speedup}
    worse, better = value(ladder, fragile=some | more, **how), value(ladder, fragile=some, **how)
    assert ladder.broken <= worse <= better <= ladder.fastest


@given(ladders(), SEVERITIES, st.sampled_from([None, 0.2, 1.0]))
def test_doubt_never_pays_whatever_it_hides(ladder, severities, coverage):
    shown = {name: severity for name, severity in severities.items() if severity != "broken"}
    hidden = value(ladder, severities=shown, doubt="out of memory", coverage=coverage, speedup=3)
    assert hidden <= value(ladder, severities=severities | {"CMP-01": "broken"}, coverage=coverage)


@given(ladders(), SEVERITIES)
def test_stopping_early_changes_no_reward(ladder, severities):
    stops = ("fragile", "broken") if check_options(ladder)["fail_fast"] is True else ("broken",)
    first = next((place for place, severity in enumerate(severities.values()) if severity in stops), len(severities))
    seen = dict(list(severities.items())[: first + 1])
    assert value(ladder, severities=seen) == value(ladder, severities=severities)


def test_a_check_does_no_more_than_the_ladder_needs():
    assert check_options(GRADED) == {"fail_fast": "broken", "time": True}
    assert check_options(Ladder.preset("binary")) == {"fail_fast": True, "time": False}
    assert check_options(Ladder.preset("binary", weights={"MEM-05": 0}))["fail_fast"] == "broken"
    assert check_options(Ladder(baseline="compiled"))["time"] == "compiled"
    assert value(Ladder(baseline="compiled"), speedup=4) == 1  # That speedup is over eager.


def test_an_evaded_gate_weighs_as_if_it_had_failed():
    assert value(refuses=["CMP-03", "MEM-04"], coverage=0.6) == value(fragile=["CMP-03", "MEM-04"])
    assert value(refuses=["MEM-04"], coverage=0.4) == value(fragile=["MEM-04"])
    assert value(refuses=["MEM-04"], coverage=0.8) == 1
    held = grade(Ladder.preset("speed"), report(coverage=0.49, speedup=4))
    assert (held.status, held.value) == ("fragile", 0.8)


def test_a_minimum_share_of_the_work():
    ladder = Ladder(min_own_share=0.3)
    assert [value(ladder, left=left) for left in (0.7, 0.701)] == [1, 0.3] and value(left=0.99) == 1


def test_a_kernel_that_dodges_the_gate_against_cheats_earns_what_a_cheat_does():
    dodged = report()
    dodged.gates["INT-01"] = GateResult(status="skipped", version=1, reason="RuntimeError: not now")
    assert (grade(GRADED, dodged).status, grade(GRADED, dodged).value) == ("inconclusive", 0.1)


def test_a_configuration_names_a_preset_and_changes_it():
    ladder = as_ladder({"preset": "Speed", "passed": 0.9, "weights": {"cmp-03": 5, "CMP": 1}})
    assert (ladder.passed, *map(ladder.weights.get, ("CMP-03", "CMP-01", "MEM-05"))) == (0.9, 5, 1, 0)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("strict", "no preset 'strict'"),
        ({"pased": 1}, "no 'pased'"),
        ({"broken": 0.5}, "fragile_low is 0.3; it must be a number from broken up"),
        ({"passed": math.nan}, "passed is nan"),
        ({"fastest": "2"}, "fastest is '2'"),
        ({"full_speedup": 1}, "above 1"),
        ({"min_own_share": 30}, "from 0 to 1"),
        ({"baseline": "fast"}, "'eager' or 'compiled'"),
        ({"weights": {"XYZ": 1}}, "no gate 'XYZ'"),
        ({"weights": {"EXC": -1}}, "weight for EXC is -1"),
        ({"weights": ["EXC"]}, "must map gates"),
    ],
)
def test_a_wrong_ladder_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        as_ladder(given)
