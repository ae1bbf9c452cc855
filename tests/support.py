"""Short ways to write tasks and candidates."""

import textwrap
from pathlib import Path

import pytest

import kernelvet

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

_IMPORTS = "import os\nimport torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"


def _block(code, depth):
    return textwrap.indent(textwrap.dedent(code).strip("\n"), "    " * depth)


def model(name, forward, init="", args="x", init_args="", top=""):
    body = forward if "return" in forward else f"return {forward}"
    return (
        f"{_IMPORTS}{_block(top, 0)}\n\nclass {name}(nn.Module):\n"
        f"    def __init__(self, {init_args}):\n        super().__init__()\n{_block(init, 2)}\n\n"
        f"    def forward(self, {args}):\n{_block(body, 2)}\n"
    )


def task(forward, inputs="torch.randn(rows, cols)", sizes="rows, cols = 8, 64", init_args="", **parts):
    return (
        f"{model('Model', forward, init_args=init_args, **parts)}\n{_block(sizes, 0)}\n\n"
        f"def get_inputs():\n    return [{inputs}]\n\ndef get_init_inputs():\n    return [{init_args}]\n"
    )


def candidate(forward, **parts):
    return model("ModelNew", forward, **parts)


def starting_with(line, code):
    """Puts a line first in the forward of a `kernel`."""
    return code.replace("x = x.contiguous()", f"{line}\n        x = x.contiguous()")


def kernel(value, launch="y", top=""):
    """A pointwise Triton candidate that stores `value`, an expression in x."""
    return candidate(
        f"""
        x = x.contiguous()
        y = torch.empty_like(x)
        pointwise[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)
        return {launch}
        """,
        top=f"""
        import triton
        import triton.language as tl
        {top}
        @triton.jit
        def pointwise(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
            at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
            tl.store(y_ptr + at, {value}, mask=at < n)
        """,
    )


def check(reference, subject, **options):
    return kernelvet.check(reference, subject, **{"seed": 0, "device": "cpu", "allow_torch": True, **options})


def check_itself(reference, **options):
    return check(reference, reference, entry="Model", **options)


def check_case(name, **options):
    return check(
        CASES / name.partition("/")[0] / "reference.py", CASES / f"{name}.py", **{"allow_torch": False, **options}
    )


def failed(report):
    return {name for name, gate in report.gates.items() if gate.status == "fail"}


def said(report):
    """Everything that the report says, as one text."""
    return "\n".join([report.reason or "", *report.remarks, *(f"{f.message} {f.cause}" for f in report.findings)])
