"""gatedscan under kernelvet's gates. Without a GPU its portable kernels are interpreted, with smaller heads."""

import ast
import functools
import re
import sys
from pathlib import Path

import pytest
from native_support import needs_gluon, skip_unless_native_serves
from support import ROOT, failed

import gatedscan
import kernelvet
from kernelvet import UsageError, recurrence

sys.path.append(str(ROOT / "benchmarks"))

import recurrence_bugs
import recurrence_contracts
import recurrence_faults

QUICK = {"head_size": 16, "seed": 0, "device": "cpu"}
WAIVER = "NaN and Inf may spread: within their own chunk of 64 tokens; in gradients, within their own sequence and head"


def assert_passes(report):
    assert report.verdict == "pass" and report.waivers == [WAIVER], str(report)
    assert report.gates["CMP-02"].probes > 3


def test_a_member_passes_with_one_printed_waiver():
    report = recurrence.check("simple_gla", gatedscan.chunk_simple_gla, state=False, gates="CMP-02", **QUICK)
    assert_passes(report)
    assert "waived: NaN and Inf may spread" in str(report) and report.candidate.endswith(".chunk_simple_gla")


@pytest.mark.full
def test_a_seeded_bug_is_caught():
    job = recurrence_contracts.Job("the final state has no gradient", "linear_attn", False)
    row = recurrence_contracts.judge(job, gates="CMP-02", **QUICK)
    assert row["verdict"] == "broken" and row["findings"][0]["where"].startswith("gradient of")


def test_a_wrong_kernel_that_the_chosen_gates_cannot_judge_points_to_the_gate_that_can():
    wrong = {"keywords": {"scale": 1.0}, "train": False, **QUICK}
    report = recurrence.check("linear_attn", gatedscan.chunk_linear_attn, gates="EXC-02", **wrong)
    assert report.verdict == "inconclusive" and "add CMP-01" in report.reason


def test_a_findings_replay_line_shows_it_again():
    wrong = {"keywords": {"scale": 1.0}, "train": False, "fail_fast": True, **QUICK}
    (finding,) = recurrence.check("linear_attn", "gatedscan:chunk_linear_attn", **wrong).findings
    assert eval(finding.replay, {"kernelvet": kernelvet}).findings[0] == finding


@pytest.mark.full
@pytest.mark.parametrize("member", recurrence.MEMBERS)
def test_every_member_passes_every_gate(member):
    assert_passes(recurrence.check(member, f"gatedscan.chunk_{member}", packed=True, **QUICK))


@pytest.mark.full
@pytest.mark.parametrize("member", recurrence.MEMBERS)
def test_a_kernel_that_goes_token_by_token_passes_too(member):
    assert_passes(recurrence.check(member, f"gatedscan.fused_recurrent_{member}", gates="CMP-02,EXC-01", **QUICK))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable", pytest.param("native", marks=needs_gluon)])
@pytest.mark.parametrize("form", [{}, {"packed": True}, {"state": False}], ids=str)
@pytest.mark.parametrize("member", recurrence.MEMBERS)
def test_every_member_passes_on_a_gpu(member, form, backend):
    if backend == "native":
        skip_unless_native_serves()
    function, keywords = f"gatedscan.chunk_{member}", {"backend": backend}
    assert_passes(recurrence.check(member, function, keywords=keywords, seed=0, **form))


@pytest.mark.full
@pytest.mark.parametrize("job", recurrence_contracts.jobs("bugs"), ids=lambda job: job.subject)
def test_each_seeded_bug_is_caught(job):
    row = recurrence_contracts.judge(job, **QUICK)
    assert row["verdict"] in ("fragile", "broken") and row["coverage"], row


@pytest.mark.parametrize("name", recurrence_bugs.BUGS)
def test_each_bug_still_fits_the_source(name, tmp_path):
    recurrence_bugs.seed(name, tmp_path)
    bug = recurrence_bugs.BUGS[name]
    assert ast.parse(text := (tmp_path / recurrence_bugs.COPY / bug.file).read_text()) and bug.new in text


SHORT = """
import gatedscan

def chunk(q, k, v, **options):
    assert q.shape[3] == v.shape[3] == 16
    o, state = gatedscan.chunk_linear_attn(q, k, v, **options)
    o[:, 1024:] = 0
    return o, state
"""


@pytest.mark.full
def test_a_kernel_for_one_head_size_meets_long_sequences(tmp_path, monkeypatch):
    (tmp_path / "short.py").write_text(SHORT)
    monkeypatch.syspath_prepend(tmp_path)
    report = recurrence.check("linear_attn", "short.chunk", gates="CMP-03", fail_fast=True, train=False, **QUICK)
    assert failed(report) == {"CMP-03"} and "elements are wrong" in report.findings[0].message


LEAKY = """
import torch, gatedscan

def chunk(q, k, v, **options):
    o, state = gatedscan.chunk_linear_attn(q, k, v, **options)
    return o + torch.where(o.isnan().any({axis}, keepdim=True), torch.nan, 0).to(o.dtype), state
"""


@pytest.mark.full
@pytest.mark.parametrize(("axis", "wrong"), [(0, True), (1, True), (2, True), (3, False)])
def test_a_nan_may_reach_other_channels_but_no_other_sequence_chunk_or_head(axis, wrong, tmp_path, monkeypatch):
    (tmp_path / "leaky.py").write_text(LEAKY.format(axis=axis))
    monkeypatch.syspath_prepend(tmp_path)
    report = recurrence.check("linear_attn", "leaky.chunk", gates="EXC-01", fail_fast=True, **QUICK)
    assert report.gates["EXC-01"].probes and bool(failed(report)) == wrong


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"member": "mamba"}, "one of linear_attn"),
        ({"function": "chunk_kda"}, "must be dotted"),
        ({"function": "gatedscan.chunk_kad", **QUICK}, "gatedscan has no function called chunk_kad"),
        ({"function": "os.path; import sys.exit"}, "must be dotted"),
        ({"function": lambda q, k, v: v}, "cannot be imported by name"),
        ({"function": functools.partial(gatedscan.chunk_kda, backend="native")}, "further arguments as keywords"),
        ({"head_size": 512}, "from 1 to 256"),
        ({"head_size": (64, 64, 64)}, "or a pair"),
        ({"keywords": {"scale": object()}}, "numbers, text"),
        ({"backend": "native"}, "own arguments in keywords"),
        ({"keywords": "native"}, "must map names"),
        ({"contract": kernelvet.Contract()}, "contract cannot be given"),
    ],
)
def test_misuse_is_named(arguments, words):
    with pytest.raises(UsageError, match=words):
        recurrence.check(**{"member": "kda", "function": gatedscan.chunk_kda, **arguments})


def test_the_contracts_use_only_public_names():
    text = "".join(path.read_text() for path in Path(recurrence.__file__).parent.glob("*.py"))
    imported = ", ".join(re.findall(r"(?m)^\s*from kernelvet import (.+)", text)).split(", ")
    used = {*imported, *re.findall(r"\bkernelvet\.(\w+)", text)} - {"recurrence"}
    assert "check" in used and used <= set(kernelvet.__all__)


def test_the_benchmark_takes_no_check_of_some_gates_for_one_of_all():
    some, every = (recurrence_contracts.Job("native", member, packed=False) for member in ("gla", "kda"))
    rows = [some._asdict() | {"seed": 0, "gates": "CMP"}, every._asdict() | {"seed": 0}]
    assert recurrence_contracts.finished(rows, seed=0, gates=None) == {every}
    assert recurrence_contracts.finished(rows, seed=0, gates="CMP") == {some}
    assert not recurrence_contracts.finished(rows, seed=1, gates=None)


@pytest.mark.parametrize("member", recurrence.MEMBERS)
def test_the_cases_that_show_the_peers_faults_show_none_of_ours(member, monkeypatch):
    monkeypatch.setattr(recurrence_faults, "COPIES", 3)
    found = list(recurrence_faults.results(f"gatedscan.chunk_{member}"))
    assert {outcome for outcome, _, _ in found} == {"right"}, found
