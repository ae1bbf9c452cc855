"""What is found of one task."""

import pytest
from support import candidate, check, task

from kernelvet.survey.result import Result, Settings
from kernelvet.survey.study import study

POSITIVE = "torch.rand(rows, cols)"


@pytest.fixture
def survey(tmp_path):
    def run(source, full_size=False):
        (path := tmp_path / "task.py").write_text(source)
        steps = study(str(path), True, Settings("cpu", 0, 60, 16, full_size))
        return Result(str(path), **{name: value for step in steps for name, value in step.items()})

    return run


@pytest.mark.parametrize(
    ("source", "found"),
    [
        (task("x.tanh()"), []),
        (task("x.argmax(1), x > 0"), []),
        (task("torch.fft.fft(x)"), []),
        (task("x[x > 0]"), []),
        (task("x.relu()", POSITIVE), ["passed_by_own_input", "never_negative"]),
        (task("x.relu_() * 2", POSITIVE), ["changes_inputs", "never_negative"]),
        (task("x * 1e-3"), ["passed_by_zeros", "passed_by_constant", "passed_by_stale_output"]),
        (task("x * 1e-3, x + 1"), []),
        (task("x + 1e4"), ["insensitive", "passed_by_constant", "passed_by_stale_output"]),
        (task("x.log()"), ["non_finite"]),
        (task("F.dropout(x, 0.5, self.training)"), ["random"]),
        (task("self.norm(x)", init="self.norm = nn.BatchNorm1d(64)"), ["stateful"]),
        (task("self.calls += 1\nreturn x * self.calls", init="self.calls = 1"), ["stateful"]),
    ],
)
def test_each_trait_is_found_and_no_other(survey, source, found):
    result = survey(source)
    assert result.error is None
    assert result.flaws + result.notes == found


@pytest.mark.parametrize(("forward", "degenerate"), [("x.sum(1, keepdim=True).softmax(1)", True), ("x * 1e-9", False)])
def test_degenerate_means_what_a_check_means(survey, forward, degenerate):
    report = check(task(forward), candidate(forward), gates="CMP-01")
    assert survey(task(forward)).degenerate is degenerate is ("degenerate" in (report.reason or ""))


def test_other_weights_cure_a_gain_that_starts_at_zero(survey):
    result = survey(task("x * self.gain + 1", init="self.gain = nn.Parameter(torch.zeros(64))"))
    assert (result.status, result.trials.input_change) == ("weak", 0)
    assert result.trials.input_change_other_weights > 0.1


def test_state_does_not_pass_for_a_response_to_the_input(survey):
    result = survey(task("self.calls += 1\nreturn x * 1e-5 + self.calls", init="self.calls = 0"))
    assert "insensitive" in result.flaws
    assert result.calls.repeat_change == pytest.approx(0.5, abs=1e-3)


def test_randomness_in_eval_mode_is_told_from_dropout(survey):
    assert survey(task("x + torch.randn_like(x)")).calls.random_in_eval
    assert not survey(task("F.dropout(x, 0.5, self.training)")).calls.random_in_eval


def test_a_huge_task_is_counted_and_sampled_without_shortening_its_rows(survey, monkeypatch):
    monkeypatch.setattr("kernelvet.survey.scale._LARGEST", {"cpu": 2**18})
    result = survey(task("x.softmax(1)", POSITIVE, "rows, cols = 4194304, 65536"))
    assert (result.memory.inputs, result.memory.weights, result.memory.peak) == (2**40, 0, 2**41)
    assert (result.trials.scope, result.trials.sizes) == ("batch sample", {"rows": 4})
    assert result.trials.tolerances["zeros"] == pytest.approx(1.582 / 65536, rel=0.01)


def test_fewer_rows_are_no_sample_where_rows_mix(survey, monkeypatch):
    monkeypatch.setattr("kernelvet.survey.scale._LARGEST", {"cpu": 2**12})
    source = task("x.softmax(0)", POSITIVE, "rows, cols = 16384, 64")
    smaller, own = survey(source).trials, survey(source, full_size=True).trials
    assert (smaller.scope, smaller.passing(1e-4)) == ("smaller task", [])
    assert (own.scope, own.passing(1e-4)[0]) == ("own size", "zeros")


def test_the_peak_frees_temporaries_and_counts_views_once(survey):
    forward = "for _ in range(5):\n    x = x.t().t() * self.gain\nreturn x"
    memory = survey(task(forward, init="self.gain = nn.Parameter(torch.ones(64))")).memory
    assert (memory.inputs, memory.weights, memory.peak) == (2048, 256, 3 * 2048 + 256)


def test_a_reference_that_needs_values_has_its_peak_from_a_real_run(survey):
    assert survey(task("x * x.max().item()")).memory.peak == 2 * 2048


def test_a_deep_network_keeps_every_size_but_its_batch(survey):
    result = survey(task("for _ in range(120):\n    x = -x\nreturn 2 * x", sizes="rows, cols = 16, 512"))
    assert (result.status, result.trials.scope, result.calls.sizes) == ("sound", "own size", {"rows": 2})
