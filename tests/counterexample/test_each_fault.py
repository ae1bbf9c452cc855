"""Each kind of fault is shrunk and saved, and both the replay and the script tell it from its mended twin."""

from pathlib import Path

import pytest
from support import CASES, candidate, kernel, task

from kernelvet.counterexample import storage
from kernelvet.judge import reference as judge

DOUBLE = task("2 * x")
RIGHT = candidate("2 * x")

FOLDED = {"init": "self.linear = nn.Linear(cols, 4)\nself.scale = nn.Parameter(torch.ones(4))", "init_args": "cols"}
FOLDING = FOLDED["init"] + "\nself.register_buffer('folded', self.linear.weight.detach() * {}[:, None])"
RUNNING = {"init": "self.register_buffer('mean', torch.zeros(()))"}
CENTRED = "if self.training:\n    {}\nreturn x - (x.mean() if self.training else self.mean)"
SQUARE = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * {}
"""
TUNED = kernel("tl.where(BLOCK > 32, {}, 2) * x").replace(", BLOCK=256", "").replace(", 256)", ", 32)")
TUNED = TUNED.replace(
    "@triton.jit", "@triton.autotune([triton.Config({{'BLOCK': b}}) for b in (32, 64)], [])\n@triton.jit"
)
DROPOUT = "F.dropout(x, 0.5, self.training)"
RESTLESS = "calls.append(0)\nreturn torch.nextafter(2 * x, 2 * x + (len(calls) % 3 == 0))"
REMEMBERS = "seen.append(len(x))\nreturn 2 * x * (len(x) <= seen[0])"
BFLOAT = {"init": "self.w = nn.Parameter(torch.ones((), dtype=torch.bfloat16))"}
RAW = "x = x.contiguous()"
STORE = "mask=at < n)\n\n"

# By name: the gate, the task, the faulty candidate, its mended twin, and words of `smallest`.
FAULTS = {
    "value": ("CMP-01", task("x.relu()"), candidate("x.abs()"), candidate("x.relu()"), "x = [[-1]]; output at [0, 0]"),
    "nan lost": ("EXC-01", DOUBLE, kernel("tl.maximum(2 * x, -1e38)"), RIGHT, "x = [[nan]]"),
    "scalar nan": (
        "CMP-01",
        task("x.logsumexp((0, 1))"),
        candidate("x.exp().sum().log()"),
        candidate("x.logsumexp((0, 1))"),
        "got inf",
    ),
    "imprecise": ("PRC-01", DOUBLE, candidate("2 * x.half().to(x.dtype)"), RIGHT, "float32[1, "),
    "shape": ("CMP-03", DOUBLE, candidate("2 * x.squeeze()"), RIGHT, "got shape (), expected shape (1, 1)"),
    "dtype": ("PRC-01", DOUBLE, candidate("2 * x.float()"), RIGHT, "got float32, expected float16"),
    "named tuple": (
        "CMP-01",
        task("x.max(1)"),
        candidate("x.amax(1), x.shape[1] - 1 - x.flip(1).argmax(1)"),
        candidate("tuple(x.max(1))"),
        "x = [[0, 0]]; output[1] at [0]: got 1, expected 0",
    ),
    "raises": ("CMP-01", DOUBLE, candidate("assert x.max() < 50\nreturn 2 * x"), RIGHT, "raises AssertionError"),
    "exits": ("CMP-03", DOUBLE, candidate("os._exit(0) if len(x) % 2 else 2 * x"), RIGHT, "exits its process"),
    "gradient": (
        "CMP-02",
        task("x * x"),
        candidate("Square.apply(x)", top=SQUARE.format("1")),
        candidate("Square.apply(x)", top=SQUARE.format("grad")),
        "gradient of x at [0, 0]",
    ),
    "folded weights": (
        "CMP-04",
        task("F.linear(x, self.linear.weight) * self.scale", **FOLDED),
        candidate("F.linear(x, self.folded)", init=FOLDING.format("self.scale.detach().sign()"), init_args="cols"),
        candidate("F.linear(x, self.folded)", init=FOLDING.format("self.scale.detach()"), init_args="cols"),
        "random weights",
    ),
    "argument": (
        "CMP-04",
        task("self.k * x", init="self.k = k", init_args="k", sizes="rows, cols, k = 8, 64, 2.0"),
        candidate("2 * x", init_args="k"),
        candidate("self.k * x", init="self.k = k", init_args="k"),
        "argument k = ",
    ),
    "eval after training": (
        "CMP-04",
        task(CENTRED.format("self.mean.lerp_(x.mean() + 4, 0.5)"), **RUNNING),
        candidate(CENTRED.format("pass"), **RUNNING),
        candidate(CENTRED.format("self.mean.lerp_(x.mean() + 4, 0.5)"), **RUNNING),
        "eval mode; call 2 of one model",
    ),
    "half": (
        "PRC-01",
        task("self.linear(x)", **FOLDED),
        candidate("self.linear(x) + (x.element_size() == 2)", **FOLDED),
        candidate("self.linear(x)", **FOLDED),
        "x: float16[1, 1]",
    ),
    "dropout": ("CMP-01", task(DROPOUT), candidate(f"{DROPOUT}.abs()"), candidate(DROPOUT), "got 1, expected -1"),
    "expanded": ("MEM-04", DOUBLE, candidate("2 * x + (x.stride(0) == 0)"), RIGHT, "expanded from its first"),
    "changes upstream": (
        "MEM-01",
        task("x * x"),
        candidate("Square.apply(x)", top=SQUARE.format("grad.mul_(2) / 2")),
        candidate("Square.apply(x)", top=SQUARE.format("grad")),
        "changes the upstream gradient of output",
    ),
    "autotune": ("CMP-01", DOUBLE, TUNED.format(3), TUNED.format(2), "autotune config 1"),
    "strides": ("MEM-04", DOUBLE, kernel("2 * x").replace(RAW, "pass"), kernel("2 * x"), "first half of a wider"),
    "offset": ("MEM-04", DOUBLE, candidate("2 * x + x.data_ptr() % 8"), RIGHT, "past an aligned address"),
    "changes": ("MEM-01", DOUBLE, candidate("x.mul_(2)"), RIGHT, "changes x: 1 of 1 elements"),
    "overruns": ("MEM-02", DOUBLE, kernel("2 * x").replace(STORE, "mask=at <= n)\n\n"), kernel("2 * x"), "writes out"),
    "varies": ("ORD-02", DOUBLE, candidate(RESTLESS, top="calls = []"), RIGHT, "give different bits"),
    "first shape": ("CMP-03", DOUBLE, candidate(REMEMBERS, top="seen = []"), RIGHT, "call 2 of one model"),
    "tiny weights": (
        "PRC-01",
        task("x * self.w", "torch.randn(rows, cols).bfloat16()", **BFLOAT),
        candidate("x * self.w.half().to(x.dtype)", **BFLOAT),
        candidate("x * self.w", **BFLOAT),
        "random weights times",
    ),
    "unwritten": ("MEM-03", DOUBLE, candidate("torch.empty_like(x).add_(2 * x)"), RIGHT, "got nan"),
}

RARER = ("changes upstream", "dropout", "expanded", "scalar nan")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.full] * (name in RARER)) for name in FAULTS])
def test_fault(name, saved, replay, script):
    gate, reference, faulty, mended, words = FAULTS[name]
    finding = saved(reference, faulty, gate)
    assert words in finding.smallest
    assert replay(finding.saved)[0] == 1
    assert replay(finding.saved, fixed=mended)[0] == 0
    status, output = script(finding.saved)
    assert status == 1, output
    status, output = script(finding.saved, mended)
    assert status == 0, output


def test_a_sample_of_the_batch(saved, script, monkeypatch):
    monkeypatch.setitem(judge._WHOLE, "cpu", 2**12)
    reference = task("x.cumsum(1)", sizes="rows, cols = 200, 50")
    finding = saved(reference, candidate("x.cumsum(1) + (torch.arange(len(x)) == 199)[:, None]"), "CMP-01", shrink=0)
    assert storage.read(Path(finding.saved)).fault.rows[-1] == 199
    assert (script(finding.saved)[0], script(finding.saved, candidate("x.cumsum(1)"))[0]) == (1, 0)


@pytest.mark.full
def test_a_hang_is_saved_as_it_is(saved, replay):
    finding = saved(DOUBLE, candidate("while x.isnan().sum() == 2: pass\nreturn 2 * x"), "EXC-01", timeout=2)
    assert finding.smallest.startswith("not shrunk")
    assert (replay(finding.saved)[0], replay(finding.saved, fixed=RIGHT)[0]) == (1, 0)


def test_script_prints_three_results(saved, script):
    folder = saved(task("x.relu()"), candidate("x.abs()"), "CMP-01").saved
    lines = script(folder)[1].splitlines()
    assert {"got        1.0", "reference  0.0"} <= set(lines)
    assert any(line.startswith("expected   0.0 +- ") for line in lines)
    text = Path(folder, "show.py").read_text()
    assert len(text.splitlines()) < 180
    assert not any(part in text for part in ("Autotuner", "subprocess", "backward", "pickle", "type: ignore"))


def test_script_does_not_take_another_error_for_the_fault(saved, script):
    folder = saved(DOUBLE, candidate("3 * x"), "CMP-01").saved
    assert script(folder, "import no_such_module\n")[0] == 3
    Path(folder, "reference.py").write_text(task("4 * x"))
    assert script(folder)[0] == 3


def test_triton_kernel_with_a_loop(saved, script):
    finding = saved(CASES / "matmul/reference.py", CASES / "matmul/drops_k_tail.py", "CMP-03")
    assert finding.smallest.endswith("a = [[1]]; b = [[1]]; output at [0, 0]: got 0, expected 1")
    assert script(finding.saved)[0] == 1


def test_fix_may_keep_its_weights_in_another_order(saved, replay):
    folder = saved(CASES / "linear_act/reference.py", CASES / "linear_act/fixed_slope.py", "CMP-04").saved
    assert replay(folder, fixed=(CASES / "linear_act/reordered_weights.py").read_text())[0] == 0


def test_stray_read_that_changes_no_output(saved, replay, script):
    finding = saved(DOUBLE, kernel("2 * x").replace("at, mask=at < n).to", "at).to"), "MEM-02")
    status, output = script(finding.saved)
    assert status == 1 and "tl.load(x_ptr + at)" in output and "elements outside" in output, output
    assert script(finding.saved, kernel("2 * x"))[0] == 0
    assert (replay(finding.saved)[0], replay(finding.saved, fixed=kernel("2 * x"))[0]) == (1, 0)


def test_fault_of_no_single_output_replays_its_gate(saved, replay):
    reused = candidate("return torch.mul(x, 2, out=self.out)", init="self.out = torch.empty(0)")
    finding = saved(DOUBLE, reused, "ORD-02")
    assert "there is no script" in finding.smallest
    assert {path.name for path in Path(finding.saved).iterdir()} == {
        "candidate.py",
        "counterexample.json",
        "reference.py",
    }
    assert (replay(finding.saved)[0], replay(finding.saved, fixed=RIGHT)[0]) == (1, 0)


def test_fault_that_needs_the_runners_history_replays_its_gate(saved, replay):
    tiring = candidate("calls.append(0)\nreturn 2 * x + (len(calls) > 4)", top="calls = []")
    finding = saved(DOUBLE, tiring, "CMP-01")
    assert "does not show again in a new process" in finding.smallest
    assert replay(finding.saved)[0] == 1


@pytest.mark.parametrize(
    ("gate", "theirs"),
    [("CMP-01", kernel("3 * x")), ("MEM-02", kernel("2 * x").replace("at, mask=at < n).to", "at).to"))],
    ids=["wrong values", "a stray read"],
)
def test_the_script_serves_triton_kernels_that_the_candidate_imports(gate, theirs, saved, script, tmp_path):
    (library := tmp_path / "library").mkdir()
    (library / "theirs.py").write_text(theirs)
    importing = f"import sys\nsys.path.append({str(library)!r})\nimport theirs\nclass ModelNew(theirs.ModelNew): ...\n"
    (library / "candidate.py").write_text(importing)
    finding = saved(DOUBLE, library / "candidate.py", gate, shrink=0)
    assert "mend_interpreter()" in Path(finding.saved, "show.py").read_text() and script(finding.saved)[0] == 1


@pytest.mark.parametrize("least", [1e-30, 1e-2], ids=["a small fault", "a gross one"])
def test_the_script_excuses_an_early_flush_as_the_check_does(saved, script, least):
    inputs = "torch.randn(rows, cols), torch.linspace(-100, 0, rows * cols).view(rows, cols)"
    reference = task("(1e9 * x * 0.01) * g.exp()", inputs, args="x, g")
    forward = "factor = 0.01 * g.exp()\nreturn 1e9 * x * factor.masked_fill(factor < {}, 0)"
    wrong, mended = (candidate(forward.format(floor), args="x, g") for floor in (least, 1.2e-38))
    finding = saved(reference, wrong, "CMP-01", shrink=0)
    assert (script(finding.saved)[0], script(finding.saved, fixed=mended)[0]) == (1, 0)
