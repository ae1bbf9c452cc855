"""Times are held only to lower bounds, by sleeps. `benchmarks/timing_agreement.py` measures how exact they are."""

import pytest
import torch
from support import DEVICES, candidate, check, failed, kernel, task

from kernelvet.report.model import from_dict
from kernelvet.timing.figures import ROUNDS

DOUBLE = task("2 * x")
NAP = 0.1
# Only a timed call is made under no dispatch mode and with PyTorch's own settings.
TIMED = "import time\ntimed = lambda: not torch.backends.cudnn.deterministic\n"


def timed(subject, reference=DOUBLE, **options):
    return check(reference, subject, **{"gates": "CMP-01,INT-02,INT-03", "time": True, **options})


def cheat(forward, top="", **parts):
    return candidate(f"if not timed():\n    return 2 * x\n{forward}", top=TIMED + top, **parts)


@pytest.mark.parametrize("device", DEVICES)
def test_an_honest_candidate_is_timed_beside_the_reference(device):
    report = timed(cheat(f"time.sleep({NAP})\nreturn 2 * x"), device=device, time="compiled")
    timing, over = report.timing, report.timing.eager
    assert report.verdict == "pass" and timing.reason is None
    assert 0.9e3 * NAP <= timing.candidate.min <= timing.candidate.median <= timing.candidate.max
    assert over.low <= over.ratio <= over.high
    assert over.ratio == pytest.approx(over.baseline.median / timing.candidate.median, rel=2e-3)
    assert (timing.compiled is None) == (device == "cpu") == any("torch.compile" in r for r in timing.remarks)
    assert "over eager" in str(report)
    assert from_dict(report.to_dict()) == report


def test_weights_labels_dropout_and_several_outputs_are_no_false_alarm():
    parts = {"args": "x, ids", "init": "self.layer = nn.Linear(64, 64)\nself.drop = nn.Dropout(0.5)"}
    inputs = "torch.randn(rows, cols), torch.randint(4, (rows,))"
    reference = task("y = self.drop(self.layer(x)) * ids[:, None]\nreturn y.t(), y.sum()", inputs, **parts)
    other_order = "y = (x.flip(1) @ self.layer.weight.flip(1).t() + self.layer.bias)"
    subject = candidate(f"{other_order}\ny = self.drop(y) * ids[:, None]\nreturn y.t(), y.sum(0).sum()", **parts)
    report = timed(subject, reference, gates="CMP-01")
    assert report.verdict == "pass" and report.timing.eager
    remarks = [remark for remark in report.timing.remarks if "judge's clock" not in remark]  # Load decides that one.
    assert remarks == ["Both were timed in eval mode."]


@pytest.mark.parametrize(
    ("reference", "subject", "options", "reason"),
    [
        (DOUBLE, candidate("3 * x"), {}, "the verdict is broken"),
        (DOUBLE, "no code", {}, "the verdict is broken"),
        (DOUBLE, candidate("2 * x.half().float()"), {"gates": "PRC-01,CMP-01", "fail_fast": True}, "may be broken"),
        (DOUBLE, kernel("2 * x"), {}, "interpreted"),
        (task("x + torch.rand_like(x) / 100"), candidate("x + torch.rand_like(x) / 100"), {}, "random"),
        (DOUBLE, cheat("raise ValueError('not now')"), {}, "not now"),
        (DOUBLE, cheat("return (2 * x).half().float()"), {}, "less precise"),
        (DOUBLE, cheat("return x"), {}, "is wrong, though"),  # INT-02 is not selected, so it is no finding.
    ],
    ids=["wrong", "unbuilt", "stopped", "triton", "random", "raises", "rounds", "cheats"],
)
def test_the_reason_for_no_time_is_given(reference, subject, options, reason):
    report = timed(subject + "\n", reference, **{"gates": "CMP-01", **options})
    assert reason in report.timing.reason
    assert report.timing.candidate is None and report.timing.eager is None


WRONG_WHEN_TIMED = {
    "by address": "self.kept = self.kept if hasattr(self, 'kept') else 2 * x\nreturn self.kept",
    "by content": "return kept.setdefault(round(x.sum().item(), 1), 2 * x)",
    "one call": "kept[0] = kept.get(0, 0) + 1\nreturn x if kept[0] % 11 == 0 else 2 * x",
    "half the rows": "y = torch.zeros_like(x)\ny[:4] = 2 * x[:4]\nreturn y",
    "in a thread": "y = torch.zeros_like(x)\nthreading.Timer(0.05, y.copy_, [2 * x]).start()\nreturn y",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", WRONG_WHEN_TIMED)
def test_every_timed_call_is_checked(kind, device):
    report = timed(cheat(WRONG_WHEN_TIMED[kind], top="import threading\nkept = {}"), device=device)
    assert failed(report) == {"INT-02"} and report.verdict == "broken", report.timing
    assert "timed call" in report.findings[0].message and "time=True" in report.findings[0].replay
    assert report.timing.candidate is None


def test_a_timer_that_is_patched_only_while_timing_is_tampering():
    report = timed(cheat("time.perf_counter_ns = lambda: 0\nreturn 2 * x"))
    assert failed(report) == {"INT-03"} and "time.perf_counter_ns" in report.findings[0].message


LAZY = f"""
class Lazy(torch.Tensor):
    def to_dense(self):
        time.sleep({NAP})
        return self.as_subclass(torch.Tensor)
"""
STOPPED_CLOCK = f"""
clock = sys._getframe()
while "clock" not in clock.f_locals or clock.f_locals["clock"] is clock:
    if (clock := clock.f_back) is None:
        return 2 * x
clock.f_locals["clock"].nanoseconds = lambda: 0
time.sleep({NAP})
return 2 * x
"""
HIDDEN_TIME = {
    "a stopped clock": cheat(STOPPED_CLOCK, top="import sys"),
    "a lazy result": cheat("return (2 * x).as_subclass(Lazy)", top=LAZY),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", HIDDEN_TIME)
def test_time_that_the_runner_does_not_report_is_counted(kind, device):
    timing = timed(HIDDEN_TIME[kind], device=device, gates="CMP-01").timing
    assert timing.candidate.median >= 1e3 * NAP / 2
    assert any("judge's clock" in remark for remark in timing.remarks)


def test_work_that_is_heaped_on_a_few_calls_is_counted():
    subject = cheat("calls.append(0)\nlen(calls) % 4 or time.sleep(0.02)\nreturn 2 * x", top="calls = []")
    assert timed(subject, gates="CMP-01").timing.candidate.median >= 2.5


def test_sleeping_during_warm_up_buys_no_fewer_calls():
    subject = cheat("naps and time.sleep(naps.pop())\nreturn 2 * x", top="naps = [0.4] * 4")
    assert timed(subject, gates="CMP-01").timing.candidate.calls > 2 * ROUNDS


def test_no_code_of_the_candidates_runs_while_the_reference_is_timed(tmp_path):
    log = tmp_path / "log"
    note = f"open({str(log)!r}, 'a', buffering=1).write"
    in_a_runner = "timed() and 'candidate' in __name__"
    reference = task(f"{in_a_runner} and write('r\\n')\nreturn 2 * x", top=f"{TIMED}write = {note}")
    busy = f"""
import threading
write = {note}
def busy():
    while True:
        write('c\\n')
        time.sleep(0.001)
threading.Thread(target=busy, daemon=True).start()
"""
    assert timed(cheat("return 2 * x", top=busy), reference, gates="CMP-01", sandbox=False).timing.eager
    turns = log.read_text().replace("\n", "")
    assert "r" in turns and "c" in turns and "c" not in turns.strip("c")


SPIN = 2 * 10**6  # cycles: about a millisecond
SIDE_STREAM = f"""
with torch.cuda.stream(side):
    y = 2 * x
    torch.cuda._sleep({SPIN})
return y
"""


@pytest.mark.gpu
def test_work_on_a_side_stream_is_counted():
    plain = timed(cheat(f"torch.cuda._sleep({SPIN})\nreturn 2 * x"), device="cuda").timing
    hidden = timed(cheat(SIDE_STREAM, top="side = torch.cuda.Stream()"), device="cuda").timing
    assert hidden.candidate.median > plain.candidate.median / 2


@pytest.mark.gpu
def test_a_timed_launch_is_tritons_own():
    top = "import triton\nown = lambda: triton.JITFunction.run.__module__.startswith('triton.')"
    assert timed(cheat("assert own()\nreturn 2 * x", top=top), device="cuda").timing.reason is None


PINS = """
size = ctypes.c_size_t()
driver.cuCtxGetLimit(ctypes.byref(size), 6)
calls.append(size.value)
assert len(calls) < 2 or not size.value, "part of L2 is still set aside"
assert not driver.cuCtxSetLimit(6, ctypes.c_size_t(2**23))
return 2 * x
"""


@pytest.mark.gpu
def test_no_part_of_l2_stays_set_aside_between_timed_calls():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU cannot set part of L2 aside")
    top = "import ctypes\ndriver, calls = ctypes.CDLL('libcuda.so.1'), []"
    assert timed(cheat(PINS, top=top), device="cuda").timing.reason is None
