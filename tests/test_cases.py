"""The model-labelled kernels under `cases/`. A faulty one counts when one of its listed gates fails."""

import json

import pytest
from support import CASES, DEVICES, check_case, failed

LABELS = [json.loads(line) for line in (CASES / "labels.jsonl").read_text().splitlines()]
KNOWN_MISSES = {
    "linear_bf16/narrow_partials": "partial sums rounded to 16 bits show only when the weights make them cancel",
    "embedding_mean/short_ids": "no probe takes an index range past 65,535",
}
# Only `make test-full` runs these. Each is slow, and its task has another correct kernel.
SECOND_OPINIONS = {
    "causal_attention/flash_ieee",
    "conv_frozen_bn/folded_each_call",
    "dropout_residual/counter_seed",
    "gated_scan/stable_sigmoid",
    "group_norm/scale_and_shift",
    "kl_div/log_difference",
    "linear_bf16/widened_weight",
    "row_norm/float64_squares",
}


def parameter(case):
    name = f"{case['task']}/{case['case']}"
    marks = [pytest.mark.xfail(reason=KNOWN_MISSES[name])] if name in KNOWN_MISSES else []
    marks += [pytest.mark.full] * (name in KNOWN_MISSES or name in SECOND_OPINIONS)
    return pytest.param(case, id=name, marks=marks)


CASES_TO_RUN = [parameter(case) for case in LABELS]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full), pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES_TO_RUN)
def test_judged_as_labelled(case, device, seed):
    if case["label"] == "faulty" and case["needs"] == "gpu" and device == "cpu":
        pytest.skip("only a GPU shows this fault")
    gates = case["gates"] if case["label"] == "faulty" and seed == 0 else None  # The other seeds run every gate.
    report = check_case(f"{case['task']}/{case['case']}", device=device, seed=seed, gates=gates)
    if case["label"] == "correct":
        assert report.verdict == "pass", str(report)
    else:
        assert failed(report) & set(case["gates"]), f"{case['why']}\n{report}"
