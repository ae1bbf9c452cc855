"""The model-labelled kernels under `cases/`. A faulty one counts when one of its listed gates fails."""

import json

import pytest
from support import CASES, DEVICES, check_case, failed

LABELS = [json.loads(line) for line in (CASES / "labels.jsonl").read_text().splitlines()]
KNOWN_MISSES = {
    "linear_bf16/narrow_partials": "partial sums rounded to 16 bits show only when the weights make them cancel",
    "embedding_mean/short_ids": "no probe takes an index range past 65,535",
}


def parameter(case):
    name = f"{case['task']}/{case['case']}"
    marks = [pytest.mark.xfail(reason=KNOWN_MISSES[name])] if name in KNOWN_MISSES else []
    return pytest.param(case, id=name, marks=marks)


CASES_TO_RUN = [parameter(case) for case in LABELS]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full), pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES_TO_RUN)
def test_judged_as_labelled(case, device, seed):
    if case["label"] == "faulty" and case["needs"] == "gpu" and device == "cpu":
        pytest.skip("only a GPU shows this fault")
    report = check_case(f"{case['task']}/{case['case']}", device=device, seed=seed)
    if case["label"] == "correct":
        assert report.verdict == "pass", str(report)
    else:
        assert failed(report) & set(case["gates"]), f"{case['why']}\n{report}"
