"""Other sizes and arguments can change what the reference means. A right kernel is not failed for that."""

import pytest
from support import DEVICES, candidate, check, task

from kernelvet.judge.reference import Reference
from kernelvet.probes.probe import Probe
from kernelvet.source import read_source
from kernelvet.task.kernelbench import KernelBenchTask

RATE = {"init_args": "p", "sizes": "rows, cols, p = 8, 64, 0.0"}
TURNED_ON = {
    "by an argument": ("self.p = p", RATE),
    "by the mode": ("self.p = 0.25\nself.eval()", {}),
}
OWN_MASK = "(torch.rand_like(x.t().contiguous()).t() >= p)"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", TURNED_ON)
@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        ("nn.functional.dropout(x, p)", "pass"),
        (f"x * {OWN_MASK} / (1 - p)", "pass"),
        ("x.clone()", "fragile"),
        ("x * (torch.rand_like(x) >= 3 * p) / (1 - 3 * p)", "fragile"),
    ],
    ids=["the same numbers", "its own numbers", "no dropout", "another rate"],
)
def test_dropout_that_the_task_leaves_off_is_judged_by_its_statistics(forward, verdict, how, device):
    init, parts = TURNED_ON[how]
    reference = task("nn.functional.dropout(x, self.p, self.training)", init=init, **parts)
    code = candidate(f"p = self.p * self.training\nreturn {forward}", init=init, init_args=parts.get("init_args", ""))
    report = check(reference, code, gates="CMP-04", device=device)
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_oracle_moves_to_the_gpu_only_for_the_gpus_own_random_numbers(monkeypatch, training, gradients):
    source = task("nn.functional.dropout(x, 0.25, self.training)", init="self.eval()")
    reference = Reference(KernelBenchTask(read_source(source, "reference", "Model")), 0, "cpu")
    devices, runner = [], reference._runner

    def with_a_generator_of_its_own(probe, device, *arguments, **options):
        devices.append(device)
        reference.call_seed = lambda call: len(device)
        return runner(probe, "cpu", *arguments, **options)

    monkeypatch.setattr(reference, "_runner", with_a_generator_of_its_own)
    monkeypatch.setattr(reference, "_builder", Reference(reference.task, 0, "cpu")._builder)
    reference.device = "cuda"
    expectation = reference.prepare(Probe(training=training, gradients=gradients), frozenset()).expectation
    assert devices == ["cpu", "cuda"][: 1 + training]
    assert expectation.trace.native["output"].equal(expectation.on_device["output"])


@pytest.mark.parametrize(("init", "parts"), [*TURNED_ON.values(), ("self.p = 0.0625", {})])
def test_other_numbers_are_not_taken_for_rounding_where_they_land_close(init, parts):
    reference = task("nn.functional.dropout(x, self.p, self.training).sum()", init=init, **parts)
    forward = f"p = self.p * self.training\nreturn (x * {OWN_MASK} / (1 - p)).sum()"
    code = candidate(forward, init=init, init_args=parts.get("init_args", ""))
    for seed in range(12):
        report = check(reference, code, gates="CMP-01,CMP-04" if seed < 4 else "CMP-04", seed=seed)
        assert report.verdict == "pass", str(report)


@pytest.mark.parametrize(
    ("forward", "verdict"), [("x.cumsum(1)", "pass"), ("x.cumsum(1) + (self.longest < 64)", "fragile")]
)
def test_a_mask_is_never_made_so_short_that_it_broadcasts(forward, verdict):
    init = "self.longest = longest\nself.register_buffer('mask', torch.ones(longest, longest).triu())"
    masked = "(x[:, :, None] * self.mask[: x.shape[1], : x.shape[1]]).sum(1).expand_as(x)"
    reference = task(masked, init=init, init_args="longest", sizes="rows, cols, longest = 8, 32, 64")
    report = check(reference, candidate(forward, init=init, init_args="longest"), gates="CMP-03")
    assert report.verdict == verdict, str(report)
