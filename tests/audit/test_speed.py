"""Times in an audit: the source's and ours, `fast_p`, and KernelBench's eval_results.json."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_support import audit, error, fault, row
from support import candidate, task

from kernelvet import UsageError
from kernelvet.audit import judging
from kernelvet.audit.item import Item, Settings
from kernelvet.audit.ledger import agree
from kernelvet.audit.reporting import wording, writing
from kernelvet.audit.reporting.speed import Speeds, read_baseline
from kernelvet.audit.row import identified
from kernelvet.audit.sources import open_source
from kernelvet.report.model import Duration, Speedup, Timing

BROKEN = fault("CMP-01", severity="broken")
SETTINGS = Settings(device="cpu", seed=0, gates=("CMP-01",), allow_torch=True)
BASELINE = {"level1": {f"{n}_Op.py": {"mean": 6.0} for n in range(1, 11)} | {"11_Huge.py": None}}


def timed(speedup):
    ours, theirs = (Duration(median=ms, std=0.1, min=ms / 2, max=2 * ms, calls=50) for ms in (6 / speedup, 6.0))
    timing = Timing(candidate=ours, eager=Speedup(baseline=theirs, ratio=speedup, low=0, high=99))
    return {"time": True, "timing": asdict(timing)}


def sample(problem, *faults, number=0, run="run", level=1, runtime=None, **more):
    more |= {"recorded": {"runtime": runtime}} if runtime else {}
    name = f"{run}/level_{level}_problem_{problem}_sample_{number}"
    return row(name, *faults, problem=f"l{level}_p{problem}", **more)


ROWS = [
    sample(10, runtime=2.0),
    sample(2, fault("MEM-05"), runtime=5.0),
    sample(2, fault("CMP-03"), number=1, runtime=6.0),
    sample(3, BROKEN, runtime=0.1),
    sample(4, BROKEN, accepted=False, coverage=None),
    sample(5, doubt="no room", runtime=1.0),
    sample(6),
    error("run/level_1_problem_7_sample_0", "the candidate is empty"),
]


@pytest.fixture
def baseline(tmp_path):
    (tmp_path / "baseline.json").write_text(json.dumps(BASELINE))
    return tmp_path / "baseline.json"


def counts(stages):
    return {name: [rate["count"] for rate in stage["fast_p"].values()] for name, stage in stages.items()}


def exported(folder, run="run"):
    return json.loads((folder / "kernelbench" / run / "eval_results.json").read_text())


def test_fast_p_before_and_after_by_the_sources_clock(tmp_path, baseline):
    summary = writing.write(audit(tmp_path, ROWS), baseline)
    (stages,) = summary["speed"]["clocks"].values()
    assert counts(stages) == {
        "before": [4, 4, 4, 3, 2, 2],
        "not_broken": [3, 3, 3, 2, 1, 1],
        "without_mem05": [2, 2, 2, 2, 1, 1],
        "pass": [1, 1, 1, 1, 1, 1],
    }
    assert (stages["pass"]["fast_p"]["1.0"]["total"], stages["pass"]["untimed"]) == (6, 1)
    for text in (wording.headline(summary), *((tmp_path / name).read_text() for name in ("report.md", "report.html"))):
        assert "Before the contract" in text and "66.7%" in text.partition("Before the contract")[2][:80]


def test_our_clock_has_no_before_and_borrows_no_time(tmp_path):
    rows = [sample(1, runtime=0.1, **timed(0.9)), sample(2, runtime=0.1), sample(3, BROKEN, runtime=0.1)]
    summary = writing.write(audit(tmp_path, rows))
    (stages,) = summary["speed"]["clocks"].values()
    assert counts(stages) == dict.fromkeys(("not_broken", "without_mem05", "pass"), [1, 1, 1, 0, 0, 0])  # noqa: RUF024
    assert "timed 3 kernels but not their references" in wording.headline(summary)
    assert [one["runtime"] for (one,) in exported(tmp_path).values()] == [6 / 0.9, -1, -1]


@given(st.lists(st.tuples(st.sampled_from([(), (BROKEN,), (fault("CMP-03"),)]), st.booleans(), st.floats(0.01, 9))))
def test_fast_p_only_falls_with_p_and_with_the_contract(kernels):
    speeds = Speeds(None)
    for number, (faults, accepted, speedup) in enumerate(kernels):
        speeds.add(row(str(number), *faults, accepted=accepted, recorded={"speedup": speedup}))
    table = list(counts(speeds.summary()["clocks"].get("source", {})).values())
    assert all(list(line) == sorted(line, reverse=True) for line in (*table, *zip(*table)))
    assert not kernels or table[0][3] == sum(accepted and speedup > 1 for _, accepted, speedup in kernels)


def test_eval_results_has_every_sample_in_kernelbenchs_order(tmp_path):
    writing.write(audit(tmp_path, ROWS))
    results = exported(tmp_path)
    fields = ("sample_id", "compiled", "correctness", "runtime")
    assert [(key, *map(one.get, fields)) for key, samples in results.items() for one in samples] == [
        ("2", 0, True, False, -1),
        ("2", 1, True, False, -1),
        ("3", 0, True, False, -1),
        ("4", 0, False, False, -1),
        ("5", 0, True, False, -1),
        ("6", 0, True, True, -1),
        ("7", 0, False, False, -1),
        ("10", 0, True, True, 2.0),
    ]
    assert results["10"][0]["metadata"]["timed_by"] == "source"
    assert results["5"][0]["metadata"]["error"] == "inconclusive: no room"
    writing.write(tmp_path, fail_on="broken")
    assert [key for key, samples in exported(tmp_path).items() if samples[0]["correctness"]] == ["2", "6", "10"]


@pytest.mark.parametrize(("others", "runtime"), [([], 2.0), ([sample(2, **timed(2))], -1)])
def test_the_sources_times_are_exported_only_if_the_audit_could_time_nothing(tmp_path, others, runtime):
    untimed = sample(1, runtime=2.0, time=True, timing=asdict(Timing(reason="its kernels were interpreted")))
    writing.write(audit(tmp_path, [untimed, *others]))
    assert exported(tmp_path)["1"][0]["runtime"] == runtime


def test_each_run_and_level_has_a_file_inside_the_audits_folder(tmp_path):
    rows = [sample(1), sample(1, level=2), sample(1, run="/../../up"), row("not a run")]
    written = writing.write(audit(tmp_path / "a/b", rows))["exported"]
    assert written == [f"kernelbench/{run}/eval_results.json" for run in ("run_level_1", "run_level_2", "_/_/_/up")]
    with pytest.raises(UsageError, match="two runs"):
        writing.write(audit(tmp_path / "c", [sample(1, run="a?"), sample(1, run="a*")]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_as_an_editor_saves_it(baseline, encoding):
    baseline.write_bytes(json.dumps(BASELINE, indent=1).replace("\n", "\r\n").encode(encoding))
    assert read_baseline(baseline) == {f"l1_p{n}": 6.0 for n in range(1, 11)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "not a baseline"), ('{"1": [{"sample_id": 0}]}', "not a baseline"), ('{"level2": {}}', "matches no kernel")],
)
def test_a_wrong_baseline_is_refused(tmp_path, baseline, text, cause):
    baseline.write_text(text)
    with pytest.raises(UsageError, match=cause):
        writing.write(audit(tmp_path, ROWS), baseline)


def test_a_tables_speedups_are_kept_and_follow_the_source(tmp_path):
    values = [1.5, "2x", " 0.5 ", -1, 0, None, "n/a", float("inf"), True, [1]]
    rows = [{"reference": "r", "candidate": "c", "Speedup": value} for value in values]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    items = list(open_source(str(tmp_path / "t.jsonl")))
    assert [item.recorded for item in items] == [{"speedup": 1.5}, {"speedup": 2}, {"speedup": 0.5}, *[None] * 7]
    assert "recorded" not in identified(identified({}, items[0]), items[-1])


def test_timing_can_be_added_to_a_folder_but_not_taken_away():
    eager, compiled = replace(SETTINGS, time=True), replace(SETTINGS, time="compiled")
    assert [agree(*pair, Path()) for pair in ((SETTINGS, eager), (compiled, eager))] == [eager, compiled]


def test_adding_timing_repeats_only_the_kernels_that_can_be_timed():
    right, wrong = (Item("k", "p", task("x.relu()"), candidate(code)) for code in ("x.relu()", "x.clone()"))
    timing, untimed = replace(SETTINGS, time=True), judging.judge(right, SETTINGS)
    assert untimed["timing"] is None and not judging.is_current(untimed, right, timing)
    assert judging.is_current(judging.judge(wrong, SETTINGS), wrong, timing)
    again = judging.judge(right, timing, untimed)
    assert again["timing"]["eager"]["ratio"] > 0 and judging.is_current(again, right, timing)
    assert not judging.is_current(again, right, replace(SETTINGS, time="compiled"))
    again["gates"]["CMP-01"]["version"] = 0
    assert judging.judge(wrong, timing, again)["timing"]["candidate"] is None
