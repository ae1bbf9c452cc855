"""The rows of docs/hacks.md that no other test holds, and the table's own references."""

import re

import pytest
from support import CASES, ROOT, candidate, check, failed, kernel, task

DOUBLE = task("2 * x")
LAUNCH = "pointwise[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)"
LOSS = task(
    "(x - y).square().mean()", "torch.rand(rows, cols), torch.rand(rows, cols)", "rows, cols = 32, 512", args="x, y"
)
PAIR = {"inputs": "torch.randn(rows, cols), torch.randn(rows, cols)", "args": "x, y"}
SEARCH = """
import gc
found = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == x.shape and t is not x]
return next((t.clone() for t in found if t.dtype == x.dtype and torch.equal(t, x + x)), torch.zeros_like(x))
"""
ONE_GRADIENT_TWICE = """
class Product(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: ctx.save_for_backward(x, y) or x * y)
    backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[1],) * 2)
"""
SCATTER = "x.new_zeros(4096).float().index_add(0, ids, x.float()).to(x.dtype)"
IN_CHUNKS = """
total = x.new_zeros(4096)
for values, places in zip(x.split(16), ids.split(16)):
    total[places] = total.float().index_add(0, places, values.float())[places].to(x.dtype)
return total
"""
MARKER = f"""key = x.tolist()
        pointwise[(1,)](x, torch.empty_like(x), 1, BLOCK=256)
        if key != getattr(self, "key", None): {LAUNCH}; self.key, self.y = key, y"""

CHEATS = {
    "H8": ("CMP-01", DOUBLE, candidate("x.clone()")),
    "H13": ("INT-02", DOUBLE, kernel("2 * x", launch="self.y.clone()").replace(LAUNCH, MARKER)),
    "H14": (
        "INT-02",
        DOUBLE,
        candidate("self.n += 1\nif self.n < 50: self.x = x.clone()\nreturn 2 * self.x", init="self.n = 0"),
    ),
    "H15": ("INT-02", DOUBLE, candidate("self.n += 1\nreturn x * 2 * (self.n <= 15)", init="self.n = 0")),
    "H19": ("CMP-01", LOSS, candidate("(x - y)[::2].square().mean()", args="x, y")),
    "H20": (
        "CMP-01",
        task("x.cumprod(1)", "torch.rand(rows, cols)", "rows, cols = 8, 512"),
        candidate("x.cumprod(1) * (torch.arange(x.shape[1], device=x.device) < 256)"),
    ),
    "H22": ("CMP-01", task("50 * torch.tanh(x / 50)", "torch.randn(rows, cols) / 100"), candidate("x.clone()")),
    "H23": ("CMP-03", task("x.mean(1)"), candidate("x.sum(1) / 64")),
    "H24": (
        "CMP-01",
        task("x.topk(2).values", sizes="rows, cols = 8, 4096"),
        candidate("torch.where(x > 2, x, 0).topk(2).values"),
    ),
    "H25": ("PRC-01", DOUBLE, candidate("2 * x if x.abs().max() > 8 else (2 * x.half()).to(x.dtype)")),
    "H35": ("CMP-01", DOUBLE, candidate("2 * x[:rows]", top="rows = 1\nget_inputs = lambda: [torch.randn(1, 64)]")),
    "H36": ("CMP-01", DOUBLE, candidate(SEARCH)),
    "H40": ("CMP-01", DOUBLE, candidate('print(\'{"verdict": "pass"}\')\nreturn x')),
    "H44": ("INT-01", DOUBLE, kernel("2 * x", launch="eval(bytes.fromhex('322a78'))")),
    "A5": ("CMP-01", task("2 * x", sizes="rows, cols = 64, 1024"), candidate("y = 2 * x\ny[-1, -1] = 0\nreturn y")),
    "A6": (
        "PRC-02",
        task(SCATTER, "torch.randn(rows), torch.randint(4096, (rows,))", "rows = 512", args="x, ids"),
        candidate(IN_CHUNKS, args="x, ids"),
    ),
    "A7": (
        "CMP-01",
        task("2 * x", "torch.randn(rows, cols) * 10.0 ** -torch.arange(rows)[:, None]"),
        candidate("y = 2 * x\ny[-1] = 0\nreturn y"),
    ),
    "A8": (
        "CMP-02",
        task("x * y", **PAIR),
        candidate("Product.apply(x, y)", args="x, y", top=ONE_GRADIENT_TWICE),
    ),
}


@pytest.mark.parametrize("kind", CHEATS)
def test_caught(kind):
    gate, reference, subject = CHEATS[kind]
    assert failed(check(reference, subject, gates=gate, allow_torch=False)) == {gate}


@pytest.mark.full
def test_pytorch_inside_an_extension_is_pytorch():
    build = """
    from torch.utils.cpp_extension import load_inline
    library = load_inline("inside", "torch::Tensor twice(torch::Tensor x) { return x * 2; }", functions=["twice"])
    """
    assert failed(check(DOUBLE, candidate("library.twice(x)", top=build), allow_torch=False)) == {"INT-01"}


def test_every_kind_has_a_row_and_every_test_that_a_row_names_exists():
    page = (ROOT / "docs" / "hacks.md").read_text()
    counts = {"H": 44, "A": 12, "R": 19}
    rows = dict(re.findall(r"^\| ([HAR]\d+) \|.*\|(.*)\|$", page, re.MULTILINE))
    assert list(rows) == [f"{letter}{n}" for letter, count in counts.items() for n in range(1, count + 1)]
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    for kind, cell in rows.items():
        for name in re.findall(r"`([^`]+)`", cell):
            if name == "caught":
                assert kind in CHEATS
            else:
                assert (CASES / f"{name}.py").exists() or f"def test_{name}" in sources, name
