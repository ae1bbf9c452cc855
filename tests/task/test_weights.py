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
