"""The parts of the speed benchmark that need no GPU."""

import json
import sys
from types import SimpleNamespace

from support import ROOT
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

sys.path.append(str(ROOT / "benchmarks"))
import recurrence_report
import recurrence_times
import recurrence_tuning


def test_the_manuals_table_is_that_of_the_committed_rows():
    times = recurrence_report.Times(ROOT / "results" / "gatedscan_times_h200.jsonl")
    assert recurrence_report.table(times) in (ROOT / "docs" / "gatedscan-measurements.md").read_text()


def test_a_ratio_counts_only_what_both_ran_and_says_so(tmp_path):
    measured = [
        ("gatedscan", "batch", "weak", {"both_ms": 99}),
        ("gatedscan", "batch", "weak", {"both_ms": 1}),
        ("gatedscan", "batch", "strong", {"both_ms": 4}),
        ("fla", "batch", "weak", {"both_ms": 6}),
        ("gatedscan", "long", "weak", {"both_ms": 50}),
        ("fla", "long", "weak", {"refused": "no"}),
    ]
    rows = [dict(member="kda", library=who, case=case, decay=decay, **found) for who, case, decay, found in measured]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    times = recurrence_report.Times(path)
    assert times.against_fla("kda", "gatedscan") == "**3.00x** (1 of 3)"
    recurrence_report.plot(times, picture := tmp_path / "speed.png")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_only_a_kernel_that_carries_the_state_keeps_its_smallest_blocks(tmp_path):
    timings = [
        ({"kwargs": {"BV": block}, "num_warps": warps, "num_stages": 2}, [ms])
        for block, warps, ms in [(32, 2, 3.0), (32, 4, 2.0), (64, 4, 1.0)]
    ]
    for name in ("chunk_fwd_kernel_h", "chunk_fwd_kernel_o"):
        (tmp_path / f"{name}.autotune.json").write_text(json.dumps({"configs_timings": timings}))
    best, smallest = ({"BV": 64}, 4, 2), ({"BV": 32}, 4, 2)
    wanted = {"chunk_fwd_kernel_h": [best, smallest], "chunk_fwd_kernel_o": [best]}
    assert recurrence_tuning.shortlists(tmp_path) == wanted


def test_a_shortlist_that_does_not_fit_gives_way_to_every_configuration(monkeypatch):
    def run(tuner, most):
        fitting = [each.num_stages for each in tuner.prune_configs({}) if each.num_stages <= most]
        if not fitting:
            raise OutOfResources(2, 1, "shared memory")
        return fitting

    configs = [SimpleNamespace(kwargs={}, num_warps=4, num_stages=stages) for stages in (1, 2, 3)]
    monkeypatch.setattr(Autotuner, "prune_configs", lambda *_: configs)
    monkeypatch.setattr(Autotuner, "run", run)
    recurrence_tuning.restrict({"run": [({}, 4, 3)]})
    tuner = Autotuner.__new__(Autotuner)
    tuner.base_fn, tuner.cache = run, {}
    assert [tuner.run(3), tuner.run(2)] == [[3], [1, 2]]
    recurrence_tuning.forget()
    assert tuner.run(3) == [3]


def test_a_peer_that_cannot_decode_is_reported_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(recurrence_times, "do_bench", lambda call, **_: call().shape[0])
    monkeypatch.setattr(recurrence_times, "do_bench_cudagraph", lambda call, **_: call().shape[1])
    case = recurrence_times.Case(2, 1, 3, 16, 16)
    rows = {row["library"]: row for row in recurrence_times.rows("linear_attn", case, ["json", "gatedscan"], 1e6)}
    assert "AttributeError" in rows["json"]["refused"]
    assert (rows["gatedscan"]["forward_ms"], rows["gatedscan"]["graph_ms"]) == (2, 1)
