"""One kernel's row, judged in this process."""

import copy
import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
from support import check, kernel, starting_with, task

from kernelvet.audit import judging, profiles
from kernelvet.audit.item import Item, Settings, kept_as
from kernelvet.judge import baseline, room
from kernelvet.judge.locks import Locks

SETTINGS = Settings(device="cpu", seed=0, gates=("CMP-01", "EXC-01"))
HIDES_NAN = Item("hides", "relu", task("x.relu()"), kernel("tl.where(x > 0, x, 0.0)"), accepted=True)


@pytest.fixture(scope="module")
def stored():
    return json.loads(json.dumps(judging.judge(HIDES_NAN, SETTINGS)))


@pytest.fixture
def row(stored):
    return copy.deepcopy(stored)


@pytest.fixture
def work(monkeypatch):
    """The gates of each check that is made, and the name of each other judgement."""
    done, examine, judge = [], judging.examine, profiles.judge
    monkeypatch.setattr(judging, "examine", lambda *given: done.append(given[2].gates) or examine(*given))
    monkeypatch.setattr(profiles, "judge", lambda *given: done.append(given[0]) or judge(*given))
    return done


def statuses(row):
    return {name: gate["status"] for name, gate in row["gates"].items()}


def test_a_row_is_a_plain_check_with_ids_and_the_standard_test(row):
    plain = check(HIDES_NAN.reference, HIDES_NAN.candidate, gates=SETTINGS.gates).to_dict()
    assert row["verdict"] == plain["verdict"] == "fragile" and statuses(row) == statuses(plain)
    assert row.keys() >= plain.keys()
    about = {"format": 1, "id": "hides", "problem": "relu", "accepted": True, "sha256": HIDES_NAN.hashes}
    about |= {"operation": "elementwise", "language": "triton", "hardware": "CPU", "degenerate": False}
    assert {name: row[name] for name in about} == about
    assert {name: judgement["status"] for name, judgement in row["judgements"].items()} == {"standard": "pass"}
    files = " ".join(map(kept_as, HIDES_NAN.hashes.values()))
    replay = row["gates"]["EXC-01"]["findings"][0]["replay"]
    assert replay == f"kernelvet check {files} --device cpu --seed 0 --gates EXC-01"


def test_what_makes_a_row_stale(row):
    assert judging.is_current(row, HIDES_NAN, SETTINGS)
    assert not judging.is_current(row, replace(HIDES_NAN, candidate=kernel("x")), SETTINGS)
    assert not judging.is_current(row | {"error": "lost"}, HIDES_NAN, SETTINGS)
    assert not judging.is_current(row, HIDES_NAN, replace(SETTINGS, gates=("CMP-03",)))
    assert not judging.is_current(row, HIDES_NAN, replace(SETTINGS, profiles=("paper",)))
    for part in (row["gates"]["CMP-01"], row["judgements"]["standard"]):
        part["version"] -= 1
        assert not judging.is_current(row, HIDES_NAN, SETTINGS)
        part["version"] += 1


def test_only_a_changed_gate_is_repeated_and_the_verdict_follows_it(row, stored, work):
    row["gates"]["EXC-01"] |= {"version": 0, "status": "pass", "findings": []}
    assert judging.judge(HIDES_NAN, SETTINGS, row | {"verdict": "pass"}) == stored
    assert work == [("EXC-01",)]


def test_a_new_profile_repeats_no_gate(row, stored, work):
    amended = judging.judge(HIDES_NAN, replace(SETTINGS, profiles=("paper",)), row)
    assert amended["judgements"].pop("paper")["parts"]["EXC-01"]["status"] == "fail"
    assert amended == stored and work == ["paper"]


def test_a_failure_that_goes_away_calls_for_the_whole_check(row, work):
    row["gates"]["EXC-01"]["version"] = 0
    mended = replace(HIDES_NAN, candidate=kernel("tl.where(x < 0, 0.0, x)"))
    assert judging.judge(mended, SETTINGS, row)["verdict"] == "pass"
    assert work == [("EXC-01",), SETTINGS.gates]


@pytest.mark.parametrize("was", ["pass", "fragile", "broken"])
def test_an_amended_fragile_row_says_what_could_not_be_judged(was):
    hiding = starting_with("if (x < 0).all(): raise torch.OutOfMemoryError()", HIDES_NAN.candidate)
    item = replace(HIDES_NAN, candidate=hiding)
    row = judging.judge(item, SETTINGS)
    assert row["verdict"] == "fragile" and "ran out of memory" in row["doubt"]
    row["gates"]["CMP-01" if was == "pass" else "EXC-01"]["version"] = 0
    earlier = row | {"verdict": was, "doubt": row["doubt"] if was == "fragile" else None}
    assert judging.judge(item, SETTINGS, earlier)["doubt"] == row["doubt"]


def test_an_unusable_reference_gives_a_row_with_no_verdict():
    row = judging.judge(replace(HIDES_NAN, reference="raise ValueError('no task')\nclass Model: ..."), SETTINGS)
    assert "no task" in row["error"] and "verdict" not in row and row["id"] == "hides"


def test_a_degenerate_task_is_marked():
    row = judging.judge(replace(HIDES_NAN, reference=task("0 * x"), candidate=kernel("0 * x")), SETTINGS)
    assert (row["verdict"], row["degenerate"]) == ("inconclusive", True)


@pytest.mark.parametrize(("free", "total", "crowded"), [(24, 24, False), (20, 80, True)])
def test_only_a_probe_that_neighbours_kept_out_has_the_kernel_judged_again(row, monkeypatch, free, total, crowded):
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    monkeypatch.setattr(room, "_SHORT_PATIENCE", 0)
    with room.Room(Locks(), lambda: (free << 30, total << 30)).claimed(24 << 30, lambda: None) as obstacle:
        row["gates"]["MEM-05"]["not_tried"] = [f"x: {obstacle}"]
    on_gpu = replace(SETTINGS, device="cuda")
    assert obstacle and judging.watch_for_crowding(row, on_gpu, True) is row
    with pytest.raises(judging.Crowded) if crowded else nullcontext():
        judging.watch_for_crowding(row, on_gpu, False)


HANG = "hangs: no result within 60 s"


def hang_in_a_gate(row):
    row["gates"]["EXC-01"]["findings"][0]["message"] = HANG


def hang_in_another_test(row):
    row["judgements"]["paper"] = {"status": "fail", "reason": f"fails CMP-01 ({HANG})"}


def slow_huge_probe(row):
    row["gates"]["MEM-05"]["not_tried"] = [f"x: {HANG}"]


@pytest.mark.parametrize(
    ("edit", "again"), [(hang_in_a_gate, True), (hang_in_another_test, True), (slow_huge_probe, False)]
)
def test_a_hang_on_a_shared_gpu_counts_only_if_it_recurs_alone(row, stored, monkeypatch, edit, again):
    edit(row)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    monkeypatch.setattr(judging._Bench, "row", lambda bench, earlier: row)
    on_gpu = replace(SETTINGS, device="cuda")
    for earlier in (None, stored):
        with pytest.raises(judging.Crowded) if again else nullcontext():
            judging.judge(HIDES_NAN, on_gpu, earlier)
    assert judging.judge(HIDES_NAN, on_gpu, alone=True) is row
    assert judging.judge(HIDES_NAN, on_gpu, earlier=row) is row
    assert judging.judge(HIDES_NAN, SETTINGS) is row


@pytest.mark.full
@pytest.mark.parametrize(("when", "status"), [("len(x) > 4096", "skipped"), ("True", "fail")], ids=["slow", "hangs"])
def test_on_a_cpu_only_a_kernel_that_hung_in_our_check_fails_other_tests_for_time(when, status, monkeypatch):
    monkeypatch.setattr(baseline, "_LARGEST_ON_A_CPU", 2**12)
    slow = starting_with(f"__import__('time').sleep(600 * ({when}))", kernel("2 * x"))
    item = Item("slow", "double", task("2 * x", sizes="rows, cols = 2**14, 64"), slow)
    settings = replace(SETTINGS, gates=("CMP-01",), profiles=("paper",), timeout=2)
    first = judging.judge(item, settings)
    resumed = judging.judge(item, settings, first | {"judgements": {}})
    for row in (first, resumed):
        assert [judgement["status"] for judgement in row["judgements"].values()] == [status] * 2, row["judgements"]
