import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import candidate, check, check_case, failed, said, task

from kernelvet import Contract, UsageError
from kernelvet.contract import Limit, load

DOUBLE = task("2 * x")
TOML = """\
schema = 1
dtypes = ["float32", "bfloat16"]
in_place = ["x"]

[sizes]
cols = { multiple_of = 16 }

[ranges]
x = [0, 10]

[waive]
EXC-02 = "no subnormals reach it"
"""


def test_a_size_constraint_is_kept_and_other_sizes_still_vary():
    contract = Contract(sizes={"K": {"multiple_of": 32}})
    report = check_case("matmul/drops_k_tail", gates="CMP-03", contract=contract)
    assert report.verdict == "pass" and report.gates["CMP-03"].probes > 6
    assert report.waivers == ["K is a multiple of 32"] and "waived: K is a multiple of 32" in str(report)
    assert failed(check_case("matmul/drops_k_tail", gates="CMP-03", contract=Contract(sizes={"k": {"multiple_of": 4}})))


def test_a_pinned_size_is_never_changed():
    pinned = Contract(sizes={"rows": {"min": 8, "max": 8}, "cols": {"min": 64, "max": 64}})
    assert check(DOUBLE, candidate("2 * x if x.shape == (8, 64) else x"), contract=pinned).verdict == "pass"


def test_a_callables_sizes_are_named_by_axis():
    pair = (lambda x: 2 * x), (lambda x: x * (2 - x.shape[1] % 2))
    options = {"inputs": [torch.randn(4, 64)], "gates": "CMP-03"}
    assert check(*pair, **options).verdict == "fragile"
    assert (
        check(*pair, **options, contract=Contract(sizes={"x.shape[-1]": {"power_of_two": True, "min": 2}})).verdict
        == "pass"
    )


@given(st.integers(1, 64), st.booleans(), st.integers(0, 100), st.integers(1, 5000), st.integers(0, 10**5))
def test_the_nearest_size_is_allowed_and_an_allowed_size_is_its_own_nearest(step, power, least, most, value):
    limit = Limit(step, power, least, most)
    nearest = limit.nearest(value, otherwise=-1)
    assert limit.allows(nearest) or not any(map(limit.allows, range(1, most + 1)))
    assert nearest == value or not limit.allows(value)


def test_what_the_contract_lists_may_not_be_refused():
    picky = candidate("assert x.dtype == torch.float32 and x.shape[1] < 4096\nreturn 2 * x")
    assert check(DOUBLE, picky, gates="PRC-01,CMP-03").verdict == "pass"
    wider = Contract(dtypes=[torch.float32, "FP64"], sizes={"cols": {"include": [5000]}})
    report = check(DOUBLE, picky, gates="PRC-01,CMP-03", contract=wider)
    assert failed(report) == {"PRC-01", "CMP-03"} and "the contract demands" in said(report)


def test_other_dtypes_can_be_left_out():
    assert (
        check_case("add_relu_pair/float32_output", gates="PRC", contract=Contract(dtypes="float32")).verdict == "pass"
    )


def test_a_range_narrows_the_values_and_is_tried_throughout():
    assert (
        check(task("x.relu()"), candidate("x.nan_to_num()"), contract=Contract(ranges={"x": (0, 9)})).verdict == "pass"
    )
    gap = candidate("torch.where((x > 3e8) & (x < 4e8), 0, 2 * x)")
    assert check(DOUBLE, gap, gates="CMP-01").verdict == "pass"
    assert check(DOUBLE, gap, gates="CMP-01", contract=Contract(ranges={"x": (-1e9, 1e9)})).verdict == "fragile"


def test_in_place_fixed_and_waived():
    contract = Contract(in_place="logits", waive={"exc": "inputs are\nfinite"})
    report = check_case("cross_entropy/overwrites_logits", gates="MEM-01,EXC", contract=contract)
    assert not failed(report) and report.gates["EXC-01"].reason == "waived"
    assert report.waivers[:2] == ["logits may be overwritten", "EXC-01 is not run: inputs are finite"]
    assert check_case("linear_act/fixed_slope", gates="CMP-04", contract=Contract(fixed=["slope"])).verdict == "pass"


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + TOML.replace("\n", "\r\n").encode(),
        TOML.encode("utf-16"),
        f"Here it is:\n```toml\n{TOML}```\n".encode(),
        TOML.replace("dtypes", "DTypes").replace("in_place", "in-place").replace("float32", "FP32").encode(),
    ],
    ids=["BOM and CRLF", "UTF-16", "fenced", "letter case"],
)
def test_a_file_as_people_save_it(saved, tmp_path):
    (tmp_path / "clean.toml").write_text(TOML)
    (tmp_path / "saved.toml").write_bytes(saved)
    assert load(tmp_path / "saved.toml") == load(tmp_path / "clean.toml") != Contract()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dtypes = [", "is not TOML"),
        ("dtype = ['float32']", "has 'dtype', but it takes only"),
        ("schema = 2", "newest that this release reads"),
        ("dtypes = ['int8']", "one of float64"),
        ("dtypes = ['float16']", "the task's own dtype"),
        ("[sizes]\nK = {multiple_of = 16}", "names the size 'K'; the task has rows, cols"),
        ("[sizes]\ncols = {multiple_of = 48}", "but the task's is 64"),
        ("[sizes]\ncols = {multiple_of = 0}", "a positive whole number"),
        ("[sizes]\ncols = {include = [1099511627776]}", "too large"),
        ("[sizes]\ncols = 16", "must be a table"),
        ("[ranges]\nx = [3, nan]", "least, greatest"),
        ("in_place = ['y']", "names the argument 'y'"),
        ("[waive]\nXYZ-01 = 'because'", "there is no gate"),
        ("[waive]\nEXC-01 = true", "the reason, in words"),
    ],
)
def test_a_bad_contract_names_its_fault(text, words, tmp_path):
    (tmp_path / "contract.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        check(DOUBLE, candidate("2 * x"), contract=tmp_path / "contract.toml", gates="CMP-03")
