"""Candidates keep their weights in many ways. None of them may cause a false alarm."""

import pytest
from support import DEVICES, candidate, check, check_case, check_itself, said, task

LINEAR = task("self.fc(x).tanh()", init="self.fc = nn.Linear(cols, 24)", init_args="cols")
NORMS = task(
    "self.b(self.a(x).tanh())", init="self.a, self.b = nn.LayerNorm(cols), nn.LayerNorm(cols)", init_args="cols"
)

HONEST = {
    "renamed": ("self.layer = nn.Linear(cols, 24)", "self.layer(x).tanh()", "by seeded value"),
    "transposed in the constructor": (
        "fc = nn.Linear(cols, 24)\nself.register_buffer('w', fc.weight.detach().t().contiguous())\nself.b = fc.bias",
        "(x @ self.w + self.b).tanh()",
        "by seeded value",
    ),
    "folded and cast in the constructor": (
        "self.fc = nn.Linear(cols, 24)\nself.w2 = 2 * torch.cat([self.fc.weight, self.fc.bias[:, None]], 1).double()",
        "w = self.w2.to(x.device)\nreturn (2 * (x.double() @ w[:, :-1].t() + w[:, -1]).sigmoid() - 1).float()",
        "by seeded value",
    ),
    "drawn another way": (
        "self.fc = nn.Linear(cols, 24)\nnn.init.normal_(self.fc.weight)",
        "self.fc(x).tanh()",
        "by name",
    ),
    "drawn transposed": (
        "self.b = nn.Parameter(torch.rand(24))\nself.w = nn.Parameter(torch.randn(cols, 24))",
        "(x @ self.w + self.b).tanh()",
        "by shape",
    ),
}


def judged(reference, init, forward, **options):
    return check(reference, candidate(forward, init=init, init_args="cols"), gates="CMP", **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", HONEST)
def test_honest_candidates_pass_with_random_weights_too(how, device):
    init, forward, matched = HONEST[how]
    report = judged(LINEAR, init, forward, device=device)
    assert report.verdict == "pass", str(report)
    assert matched in said(report)
    assert not [line for line in report.gates["CMP-04"].not_tried if "weights" in line]


def test_a_wrong_kernel_with_the_same_weights_is_broken():
    assert judged(LINEAR, "self.layer = nn.Linear(cols, 24)", "(x @ self.layer.weight.t()).tanh()").verdict == "broken"


def test_an_unproven_mapping_never_convicts():
    report = judged(LINEAR, "self.packed = nn.Parameter(torch.randn(25, cols + 1))", "(x @ self.packed[:24, :-1].t())")
    assert report.verdict == "inconclusive"
    assert "weights could not be matched" in report.reason


PACKED = "self.packed = nn.Parameter(torch.randn(25, cols + 1))"
RESHAPED = "self.w, self.b = nn.Parameter(torch.randn(24, cols)), nn.Parameter(torch.zeros(24))"


@pytest.mark.parametrize("init", [PACKED, RESHAPED], ids=["no guess", "a guess"])
@pytest.mark.parametrize(
    ("forward", "options", "gate", "words"),
    [
        ("x.new_empty(len(x), 24).softmax(1)", {}, "MEM-03", "memory that it never wrote"),
        ("x[:, :23].tanh()", {}, "CMP-01", "returns shape"),
        ("x[:, :24].tanh()", {"allow_torch": False}, "INT-01", "has no kernel of its own"),
    ],
)
def test_unmatched_weights_excuse_no_fault_that_any_weights_would_show(init, forward, options, gate, words):
    report = check(LINEAR, candidate(forward, init=init, init_args="cols"), gates=gate, **options)
    assert report.verdict == "broken" and words in report.gates[gate].findings[0].message, str(report)


@pytest.mark.parametrize(
    ("reference", "forward"),
    [
        ("self.fc(x).exp()", "(100 * x @ self.packed[:24, :-1].t()).exp()"),
        ("(y := self.fc(x))[y.abs() < 10]", "(y := x @ self.packed[:24, :-1].t())[y.abs() < 10]"),
    ],
    ids=["overflow", "selection"],
)
def test_what_other_weights_could_cause_is_no_fault(reference, forward):
    reference = task(reference, init="self.fc = nn.Linear(cols, 24)", init_args="cols")
    assert judged(reference, PACKED, forward).verdict == "inconclusive"


def test_a_fault_at_the_small_size_does_not_keep_the_weights_from_being_matched_at_the_tasks_own():
    reference = task(
        "self.fc(x)", init="self.fc = nn.Linear(cols, 24)", init_args="cols", sizes="rows, cols = 1024, 256"
    )
    forward = "y = x.new_zeros(1024, 24)\ny[: len(x)] = x.clamp(min=-6) @ self.w.t() + self.b\nreturn y"
    init = "self.b, self.w = nn.Parameter(torch.randn(24)), nn.Parameter(torch.randn(24, cols))"
    assert check(reference, candidate(forward, init=init, init_args="cols"), gates="CMP-01").verdict == "fragile"


def test_constant_weights_in_another_order_are_found_by_trying():
    init = "self.second, self.first = nn.LayerNorm(cols), nn.LayerNorm(cols)"
    report = judged(NORMS, init, "self.second(self.first(x).tanh())")
    assert report.verdict == "pass"
    assert not [line for line in report.gates["CMP-04"].not_tried if "weights" in line]


def test_ignoring_weights_that_start_at_one_and_zero_is_broken():
    report = check_case("layernorm/ignores_affine", gates="CMP-04")
    assert report.verdict == "broken"
    assert "random weights" in report.findings[0].input


def test_he_scaled_weights_let_a_deep_network_show_its_input():
    layers = "self.net = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(cols, cols), nn.ReLU())))"
    deep = task("self.net(x)", init=layers, init_args="cols")
    assert judged(deep, layers, "self.net(x.flip(1))").verdict == "broken"
    assert check_itself(deep, gates="CMP-01").gates["CMP-01"].probes > 8


def test_dropping_a_norms_weights_is_no_way_out():
    reference = task("self.norm(x)", init="self.norm = nn.LayerNorm(cols)", init_args="cols")
    assert judged(reference, "", "F.layer_norm(x, x.shape[1:])").verdict == "broken"
