"""The guess that a candidate keeps to one stream saves waits. A wrong guess must change no verdict."""

import pytest
from support import candidate, check, kernel, task

from kernelvet.runner.waiting import keeps_to_one_stream

HIDDEN = """
cuda = lambda name: getattr(torch.cuda, name.replace("#", "tream"))
caller, side = cuda("current_s#")(), cuda("S#")()
wait = lambda first, second: getattr(first, "wait_s" + "tream")(second)
wait(side, caller)
with cuda("s#")(side):
    y = 2 * x
{}
return y
"""


def hidden(last):
    return candidate(HIDDEN.format(last))


@pytest.mark.parametrize(
    ("addition", "expected"),
    [
        ("# a streaming softmax", True),
        ("from triton.language.extra import libdevice", True),
        ("side = torch.cuda.Stream()", False),
        ("from torch.utils.cpp_extension import load_inline", False),
        ("fast = torch.compile(ModelNew)", False),
        ("import helper", False),
        ("from . import helper", False),
        ("def broken(:", False),
    ],
)
def test_the_guess(addition, expected):
    assert keeps_to_one_stream(kernel("2 * x") + addition) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("last", "status"), [("wait(caller, side)", "pass"), ("", "fail")])
def test_a_hidden_stream_is_judged_like_any_other(last, status):
    assert keeps_to_one_stream(hidden(last))
    assert check(task("2 * x"), hidden(last), gates="ORD-04", device="cuda").gates["ORD-04"].status == status
