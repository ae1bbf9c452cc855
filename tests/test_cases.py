"""The model-labelled kernels under `cases/`. A faulty one counts when one of its listed gates fails."""

import json

import pytest
from support import CASES, DEVICES, check_case, failed

from kernelvet.gates import GATES

LABELS = [json.loads(line) for line in (CASES / "labels.jsonl").read_text().splitlines()]
IN_SCOPE = [case for case in LABELS if case["label"] == "correct" or case["gates"][0] in GATES]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full), pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", IN_SCOPE, ids=lambda case: f"{case['task']}/{case['case']}")
def test_judged_as_labelled(case, device, seed):
    if case["label"] == "faulty" and case["needs"] == "gpu" and device == "cpu":
        pytest.skip("only a GPU shows this fault")
    report = check_case(f"{case['task']}/{case['case']}", device=device, seed=seed)
    if case["label"] == "correct":
        assert report.verdict == "pass", str(report)
    else:
        assert failed(report) & set(case["gates"]), f"{case['why']}\n{report}"
