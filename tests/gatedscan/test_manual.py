import re

from support import ROOT

from gatedscan.ops import common

MANUAL = (ROOT / "docs" / "gatedscan.md").read_text()


def test_the_example_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], names)
    assert names["o"].shape == (1, 1, 4, 128)
    assert names["o"].isfinite().all()


def test_every_refused_option_is_listed():
    row = next(line for line in MANUAL.splitlines() if "Refused by name, unless" in line)
    assert set(re.findall(r"`(\w+)`", row.split("|")[1])) == common._INSTEAD.keys()
