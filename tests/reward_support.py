"""Replies of each rank, and the workers' lifetime."""

import re

import pytest
from support import ROOT, kernel, task

from kernelvet.rewards import reward, workers
from kernelvet.rewards.alarm import Alarm

SECRET = "0123456789abcdef" * 2
RELU = task("x.relu()")
RIGHT = kernel("tl.where(x < 0, 0.0, x)")
HIDES_NAN = kernel("tl.where(x > 0, x, 0.0)")
WRONG = kernel("x")
DOUBTFUL = f"import no_such_package\n{RIGHT}"
PROSE = "I would fuse the two loops."


def replied(code):
    return f"<think>A draft:\n```python\nclass ModelNew: ...\n```</think>\nHere it is.\n\n```python\n{code}```\nDone."


def recipe(page, heading):
    """The first block under a heading of the docs."""
    return re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)[1]


@pytest.fixture(scope="module", autouse=True)
def warm_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELVET_SECRET", SECRET)
        patch.setattr(reward, "_alarm", Alarm())
        yield
    while workers._services:
        workers._services.popitem()[1].close()
