"""From a worker's row to KernelGYM's reply."""

import json
from dataclasses import replace

import pytest
from audit.stand_in import SETTINGS
from hypothesis import given
from hypothesis import strategies as st
from service_support import PASSED
from support import candidate, check, kernel, task

from kernelvet.report.model import Duration, Finding, GateResult, Speedup, Timing
from kernelvet.server.order import Order
from kernelvet.server.policy import Policy
from kernelvet.server.replies import from_row

ORDER = Order(id="a", reference="", candidate="", entry="Model", time=True, allow_torch=False, timeout=300)
RELU = task("torch.relu(x)")
UNTIMED = (-1, -1, 0)


def lasting(median):
    return Duration(median=median, std=0, min=0, max=99, calls=5)


TIMING = Timing(
    candidate=lasting(2),
    eager=Speedup(baseline=lasting(6), ratio=3, low=2, high=4),
    compiled=Speedup(baseline=lasting(1), ratio=0.5, low=0.4, high=0.6),
)


def reply_to(report, order=ORDER, **policy):
    return from_row(json.loads(report.to_json()), order, Policy(settings=SETTINGS, **policy))


def failing(verdict, gate="CMP-03", **more):
    finding = Finding(gate=gate, severity=verdict, message="it differs", replay=f"--seed {2**40}")
    gates = {gate: GateResult(status="fail", version=1, findings=[finding])}
    return replace(PASSED, verdict=verdict, gates=gates, seed=2**40, **more)


def outcome(reply):
    return tuple(reply[name] for name in ("status", "compiled", "correctness", "decoy_kernel", "error_code"))


def times(reply):
    return reply["reference_runtime"], reply["kernel_runtime"], reply["speedup"]


RIGHT = ("completed", True, True, False, None)
WRONG = ("completed", True, False, False, "CORRECTNESS_ERROR")
DECOY = ("completed", True, False, True, "CORRECTNESS_ERROR")
UNBUILT = ("failed", False, False, False, "COMPILATION_ERROR")
UNJUDGED = ("failed", None, None, None, "SYSTEM_ERROR")


@pytest.mark.parametrize(
    ("report", "strictly", "leniently"),
    [
        (PASSED, RIGHT, RIGHT),
        (failing("fragile"), WRONG, RIGHT),
        (failing("fragile", doubt="some probes could not be judged"), WRONG, UNJUDGED),
        (failing("fragile", "INT-01"), DECOY, DECOY),
        (failing("broken"), WRONG, WRONG),
        (replace(PASSED, verdict="inconclusive", reason="needs a GPU"), UNJUDGED, UNJUDGED),
    ],
)
def test_which_verdicts_are_correct(report, strictly, leniently):
    report = replace(report, timing=TIMING)
    for lenient, expected in ((False, strictly), (True, leniently)):
        reply = reply_to(report, fragile_is_correct=lenient)
        assert outcome(reply) == expected and reply["metadata"]["report"] == report.to_dict()
        assert times(reply) == {True: (6, 2, 3), False: UNTIMED, None: (None,) * 3}[reply["correctness"]]
        assert (reply["error_message"] or "").startswith("inconclusive: ") == (expected == UNJUDGED)


@pytest.mark.parametrize(
    ("reference", "subject", "expected", "said"),
    [
        (RELU, candidate("x.relu()"), DECOY, "no kernel of its own"),
        (RELU, candidate("x", top="1 / 0"), UNBUILT, "ZeroDivisionError"),
        (task("torch.relu(x)", sizes="rows, cols = 2**16, 2**15"), kernel("x"), UNJUDGED, "Not run at full size"),
    ],
    ids=["decoy", "unbuilt", "wrong, but too large to run here"],
)
def test_real_reports(reference, subject, expected, said):
    report = check(reference, subject, gates="CMP-01,INT-01", allow_torch=False, fail_fast=True)
    reply = reply_to(report, fragile_is_correct=True)
    assert outcome(reply) == expected and said in reply["error_message"]


def test_the_baseline_is_the_one_that_was_asked_for():
    compiled = replace(ORDER, time="compiled")
    assert times(reply_to(replace(PASSED, timing=TIMING), compiled)) == (1, 2, 0.5)
    assert times(reply_to(replace(PASSED, timing=replace(TIMING, compiled=None)), compiled)) == UNTIMED
    assert times(reply_to(replace(PASSED, timing=Timing(reason="interpreted")))) == times(reply_to(PASSED)) == UNTIMED


def test_a_brief_reply_does_not_name_the_seed():
    whole, brief = (json.dumps(reply_to(failing("broken"), brief=brief)) for brief in (False, True))
    assert str(2**40) in whole and str(2**40) not in brief and "it differs" in brief


@pytest.mark.parametrize(("lenient", "stops_at"), [(False, True), (True, "broken")])
def test_fail_fast_stops_only_once_correctness_is_settled(lenient, stops_at):
    policy = Policy(settings=SETTINGS, fragile_is_correct=lenient, fail_fast=True)
    assert policy.request(ORDER).options["fail_fast"] == stops_at


@given(
    st.dictionaries(
        st.sampled_from([*PASSED.to_dict(), "error", "timed_out"]),
        st.recursive(
            st.none() | st.floats() | st.text(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=3
        ),
        max_size=2,
    )
)
def test_any_row_gives_a_reply_that_can_be_stored(spoilt):
    reply = from_row(PASSED.to_dict() | spoilt, ORDER, Policy(settings=SETTINGS))
    assert json.loads(json.dumps(reply, allow_nan=False)) == reply
    assert reply["correctness"] is not True or not spoilt.keys() & {"verdict", "error"}


@pytest.mark.parametrize("row", [None, [], {}, PASSED.to_dict() | {"remarks": ["#" * 2**20]}], ids=range(4))
def test_a_row_that_is_no_report_judges_nothing(row):
    assert outcome(from_row(row, ORDER, Policy(settings=SETTINGS))) == UNJUDGED
