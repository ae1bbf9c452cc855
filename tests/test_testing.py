import re
import subprocess
import sys

import pytest
import torch
from support import ROOT

from kernelvet import UsageError
from kernelvet.testing import assert_contract

SMALL = {"device": "cpu", "allow_torch": True, "gates": "CMP-01,CMP-03"}


def mean(x):
    return x.mean(1)


def test_a_right_kernel_gives_its_report():
    report = assert_contract(lambda x: x.sum(1) / x.shape[1], mean, [torch.randn(8, 64)], **SMALL)
    assert (report.verdict, report.seed) == ("pass", 0)


def test_fail_on_lets_a_fragile_kernel_pass_but_not_a_broken_one():
    inputs = [torch.randn(8, 64)]
    with pytest.raises(AssertionError, match=r"is fragile: \[CMP-03\]"):
        assert_contract(lambda x: x.sum(1) / 64, mean, inputs, **SMALL)
    assert assert_contract(lambda x: x.sum(1) / 64, mean, inputs, fail_on="broken", **SMALL).verdict == "fragile"
    with pytest.raises(AssertionError, match="is broken"):
        assert_contract(lambda x: x.sum(1), mean, inputs, fail_on="broken", fail_fast=True, **SMALL)
    with pytest.raises(UsageError, match="fail_on is 'never'"):
        assert_contract(mean, mean, inputs, fail_on="never")


def test_an_inconclusive_check_is_no_pass():
    with pytest.raises(AssertionError, match="is inconclusive: the task is degenerate"):
        assert_contract(lambda x: x * 0, lambda x: x * 0, [torch.randn(8, 64)], fail_on="broken", **SMALL)


@pytest.mark.full
def test_the_recipe_passes_a_right_kernel_and_shows_a_wrong_ones_input(tmp_path):
    recipe = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "pytest.md").read_text(), re.DOTALL)[1]
    for name in ("correct", "plausible"):
        source = (ROOT / "examples" / "softmax" / f"{name}.py").read_text()
        (tmp_path / f"{name}.py").write_text(f"{source}\ndef softmax(x):\n    return ModelNew()(x)\n")
        (tmp_path / f"test_{name}.py").write_text(recipe.replace("my_kernels", name))
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in run.stdout and "FAILED test_plausible.py" in run.stdout, run.stdout
    assert re.search(r"fragile\[CMP-03\]: .*\n.*input +x: float32\[", run.stdout)
    assert "raise AssertionError" not in run.stdout
