"""The audit's decisions, with threads for workers."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

import pytest
from audit import stand_in
from audit.stand_in import SETTINGS, items, lines
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelvet.audit import dispatch, machine, schedule, store
from kernelvet.audit.crew import Lost, Unavailable
from kernelvet.audit.item import BadItem, Item
from kernelvet.audit.run import Summary, audit
from kernelvet.cli import audit_display
from kernelvet.errors import UsageError

GIB = 2**30
CROWDED = "if not alone: raise Crowded"
FAILS = "standard = 'fail'"


@pytest.fixture(autouse=True, scope="module")
def unsynced():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


class Worker:
    def __init__(self, crew, place):
        self.crew, self.place, self.remark, self.live = crew, place, "", False

    def start(self):
        if self.crew.broken:
            raise Unavailable("no driver")
        self.live = True

    def judge(self, item, earlier, alone):
        assert self.live
        self.crew.calls.append((item.id, self))
        try:
            row = stand_in.judge(item, self.crew.settings, earlier, alone)
        except stand_in.Crowded:
            return None
        except (ZeroDivisionError, KeyError) as error:
            self.live = False
            raise (Lost if isinstance(error, ZeroDivisionError) else Unavailable)("fell over") from None
        return row | {"alone": alone, "sharing": sum(w.live and w.place == self.place for w in self.crew.all)}

    def rest(self):
        self.live = False


class Crew:
    def __init__(self, places="00", broken=False):
        self.all, self.calls, self.broken = [Worker(self, place) for place in places], deque(maxlen=100), broken

    def has_gpu(self):
        return False

    def workers(self, settings, jobs, readable):
        self.settings = settings
        return self.all


def run(source, folder, settings=SETTINGS, crew=None, **options):
    return audit(source, folder, settings, crew=crew or Crew(), **options)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(["", CROWDED, "1 / 0", "{}[0]", "raise Crowded"]), st.integers(0, 3)), max_size=8
    ),
    st.text("01", min_size=1, max_size=4) | st.sampled_from(["0" * 8, "0" * 12 + "1" * 8]),
    st.integers(1, 5),
)
def test_every_item_gets_one_row_whatever_befalls_its_worker(kinds, places, bound):
    source = [Item(str(n), "p", str(group), kind) for n, (kind, group) in enumerate(kinds)]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "CROWDED_BATCH", bound)
        patch.setattr(schedule, "MOST_ITEMS", bound)
        summary = run(source, Path(folder), crew=Crew(places))
        rows = sorted(lines(Path(folder)), key=lambda row: int(row["id"]))
    assert summary.stopped is None and summary.judged == len(rows) == len(source)
    for item, row in zip(source, rows):
        assert ("error" in row) == (item.candidate not in ("", CROWDED))
        assert row.get("alone", False) == (item.candidate == CROWDED)
        assert not row.get("alone") or row["sharing"] == 1


def test_a_lost_kernel_is_tried_once_more(tmp_path):
    once = f"if not os.path.exists({str(tmp_path / 'seen')!r}): os.mkdir({str(tmp_path / 'seen')!r}); 1 / 0"
    run([Item("once", "p", "", once), Item("always", "p", "", "1 / 0")], tmp_path, crew=(crew := Crew()))
    assert sorted(name for name, _ in crew.calls) == ["always", "always", "once", "once"]
    assert {row["id"]: "verdict" in row for row in lines(tmp_path)} == {"once": True, "always": False}


def test_workers_that_go_away_as_rays_do_lose_no_row_and_double_none(tmp_path):
    (tries := tmp_path / "tries").mkdir()
    leaving = f"n = len(os.listdir({str(tries)!r}))\nif n < 3: os.mkdir({str(tries)!r} + f'/{{n}}'); {{}}[0]"
    run([*items(3), Item("moved", "p", "", leaving)], tmp_path, crew=(crew := Crew()))
    assert sorted(name for name, _ in crew.calls) == ["k0", "k1", "k2", *["moved"] * 4]
    assert sorted(row["id"] for row in lines(tmp_path) if "verdict" in row) == ["k0", "k1", "k2", "moved"]
    assert len(lines(tmp_path)) == 4


def test_crowded_kernels_wait_for_the_end(tmp_path):
    run([Item("crowded", "p", "", CROWDED), *items(20)], tmp_path)
    assert lines(tmp_path)[-1]["id"] == "crowded"


def test_crowded_kernels_try_again_among_few_and_do_not_wait_for_a_slow_one(tmp_path):
    (tried := tmp_path / "tried").mkdir()
    mark = f"mark = os.path.join({str(tried)!r}, item.id)\n"
    once = mark + "if not os.path.exists(mark): os.mkdir(mark); raise Crowded\nos.mkdir(mark + ' again')"
    slow = f"for _ in range(3000):\n if len(os.listdir({str(tried)!r})) < 12: time.sleep(0.01)"
    source = [Item("slow", "p", "", slow), *(Item(f"k{n}", "p", "", once) for n in range(6))]
    run([*source, Item("big", "p", "", CROWDED)], tmp_path, crew=(crew := Crew("0" * 12)))
    rows = lines(tmp_path)
    assert [row["id"] for row in rows if row["alone"]] == ["big"]
    assert [row["id"] for row in rows].index("slow") >= 4
    assert [name for name, _ in crew.calls].count("big") == 3


@pytest.mark.parametrize("count", [1, 8])
def test_a_second_try_has_few_neighbours_though_other_work_waits(tmp_path, monkeypatch, count):
    monkeypatch.setattr(dispatch, "CROWDED_BATCH", count)
    mark = f"mark = os.path.join({str(tmp_path)!r}, item.id)\n"
    once = mark + "if not os.path.exists(mark): os.mkdir(mark); raise Crowded\ntime.sleep(0.5)"
    source = [Item(f"again{n}", "p", "", once) for n in range(count)]
    source += [Item(f"k{n}", "p", "", "time.sleep(0.02)") for n in range(200)]
    run(source, tmp_path / "out", crew=Crew("0" * 12))
    rows = lines(tmp_path / "out")
    again = [row for row in rows if row["id"].startswith("again")]
    assert len(again) == count and rows[-1] not in again
    assert not any(row["alone"] for row in again) and max(row["sharing"] for row in again) <= 6


def test_an_audit_that_is_stopped_says_how_many_crowded_kernels_it_leaves(tmp_path):
    def stop_after_one(summary):
        if summary.judged:
            signal.raise_signal(signal.SIGTERM)

    source = [Item("crowded", "p", "", CROWDED), *items(50)]
    stopped = run(source, tmp_path, jobs=1, progress=stop_after_one)
    assert stopped.stopped == "signal" and "short for 1 of the kernels" in stopped.remarks[-1]
    assert not run(source, tmp_path).remarks


def test_a_worker_stays_with_its_reference_and_the_last_is_shared():
    window = schedule.Schedule()
    for n, reference in enumerate("abcabcaaaa"):
        window.add(schedule.Job(Item(str(n), "p", reference, "")))
    taken = [window.take(worker).item.reference for worker in "xyxyyyyxyx"]
    assert ("".join(taken), len(window)) == ("ababccaaaa", 0)


def test_the_source_is_read_no_further_than_the_window(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "MOST_CHARACTERS", 5000)
    read, ahead = [], []
    source = (read.append(item) or item for item in items(40, "#" * 1000))
    run(source, tmp_path, progress=lambda summary: ahead.append(len(read) - summary.done))
    assert len(read) == 40 and 0 < max(ahead) <= 5 + 2


def test_a_rerun_repeats_only_what_changed(tmp_path):
    source = [*items(4), BadItem("bad", "no candidate"), next(items(1))]
    first = run(source, tmp_path)
    assert (first.judged, first.unreadable, first.repeated) == (4, 1, 1)
    before = (tmp_path / store.RESULTS).read_bytes()
    assert run(source, tmp_path, crew=Crew(broken=True)).current == 4
    assert (tmp_path / store.RESULTS).read_bytes() == before

    source[0], source[1] = replace(source[0], candidate="said = 1"), replace(source[1], accepted=True)
    source[2], source[3] = replace(source[2], entry="Other"), BadItem("k3", "torn")
    assert run(source, tmp_path).judged == 2
    rows = {row["id"]: row for row in lines(tmp_path)}
    assert (rows["k0"]["said"], rows["k0"]["had_earlier"], rows["k1"]["accepted"]) == (1, False, True)
    assert store.item(tmp_path, rows["k2"]) == source[2] and "verdict" in rows["k3"]

    assert run(source, tmp_path, replace(SETTINGS, profiles=("paper",))).judged == 3
    assert sorted(row.get("had_earlier", False) for row in lines(tmp_path)) == [False] * 2 + [True] * 3


@pytest.mark.parametrize(
    ("candidate", "problems", "accepted", "keep_going", "stopped"),
    [
        (FAILS, 30, None, False, "wholesale"),
        ("1 / 0", 30, True, False, "wholesale"),
        (FAILS, 30, True, True, None),
        (FAILS, 3, True, False, None),
        (FAILS, 30, False, False, None),
        ("standard = 'skipped'", 30, True, False, None),
        ("standard = 'fail' if int(item.problem[1:]) % 6 else 'pass'", 30, True, False, None),
    ],
)
def test_a_wholesale_failure_stops_the_audit(tmp_path, candidate, problems, accepted, keep_going, stopped):
    source = (replace(item, accepted=accepted) for item in items(60, candidate, problems))
    summary = run(source, tmp_path, keep_going=keep_going)
    assert (summary.stopped, len(lines(tmp_path)) < 60) == (stopped, bool(stopped))
    assert bool(summary.remarks) == bool(stopped or keep_going)


def test_failures_that_only_finish_first_do_not_stop_it(tmp_path):
    slow = f"while open({str(tmp_path / store.RESULTS)!r}).read().count('\\n') < 30: time.sleep(0.01)"
    passing = [Item(f"slow{n}", f"slow{n}", f"slow{n}", slow) for n in range(4)]
    assert run([*passing, *items(60, FAILS, 30)], tmp_path, crew=Crew("00000")).stopped is None


def test_the_time_limit_stops_an_endless_source(tmp_path):
    source = (Item(str(n), "p", "", "time.sleep(0.01)") for n in itertools.count())
    summary = run(source, tmp_path, time_limit=0.5)
    assert (summary.stopped, len(lines(tmp_path))) == ("time limit", summary.judged)


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals need the main thread")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_and_a_rerun_finishes(tmp_path, number):
    before = signal.getsignal(number)
    summary = run(items(30), tmp_path, progress=lambda now: now.judged >= 3 and os.kill(os.getpid(), number))
    assert summary.stopped == "signal" and signal.getsignal(number) == before
    assert run(items(30), tmp_path).judged == 30 - summary.judged > 0
    assert len(lines(tmp_path)) == 30


def test_a_machine_that_starts_no_worker_charges_no_kernel(tmp_path):
    with pytest.raises(UsageError, match=r"no worker starts.*no driver"):
        run(items(3), tmp_path, crew=Crew(broken=True))
    with pytest.raises(UsageError, match="sees no GPU"):
        run(items(3), tmp_path / "gpu", replace(SETTINGS, device="cuda"))
    assert lines(tmp_path) == [] and not (tmp_path / "gpu").exists()


@pytest.mark.parametrize(
    ("cores", "memory", "gpus", "jobs", "placed"),
    [
        (16, 128, {"0": 78}, None, "0" * 24),
        (16, 10, {"0": 78}, None, "000"),
        (16, 128, {"3": 9, "5": 4, "6": 1}, None, "353533"),
        (4, 128, {"0": 80, "1": 80}, None, "010101"),
        (4, 1, {"0": 1}, None, "0"),
        (1, 1, {"0": 2, "1": 2}, 4, "0101"),
    ],
)
def test_workers_are_bounded_by_cores_and_memory(cores, memory, gpus, jobs, placed):
    assert "".join(machine.share(cores, memory * GIB, {k: v * GIB for k, v in gpus.items()}, jobs, ())) == placed


@pytest.mark.parametrize(("free", "workers"), [(139, 24), (78, 23), (47, 7), (39, 3), (23, 3), (15, 2), (4, 2)])
def test_workers_leave_room_for_the_largest_probe_that_the_gpu_can_hold(free, workers):
    assert len(machine.share(16, 128 * GIB, {"0": free * GIB}, None, ("MEM-05",))) == workers
    assert len(machine.share(16, 128 * GIB, {"0": free * GIB}, 20, ("MEM-05",))) == 20


def test_gpus_are_measured_under_the_users_names(tmp_path):
    (tmp_path / "driver.c").write_text("""
        static long current;
        int cuInit(unsigned flags) { return 0; }
        int cuDeviceGetCount(int *count) { *count = 3; return 0; }
        int cuDeviceGet(int *device, int index) { *device = index; return 0; }
        int cuDevicePrimaryCtxRetain(long *context, int device) { *context = (device + 1L) << 33; return device == 1; }
        int cuCtxSetCurrent(long context) { current = context; return 0; }
        int cuMemGetInfo_v2(long *free, long *total) { *free = current; return 0; }
        int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", "driver.c"], cwd=tmp_path, check=True)
    found = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    gpus = machine.Gpus({"LD_LIBRARY_PATH": found, "CUDA_VISIBLE_DEVICES": "7, 2,GPU-ab"})
    assert gpus.free() == {"7": 8 * GIB, "2": 0, "GPU-ab": 24 * GIB}


def test_progress_gives_the_rate_of_this_run_and_the_time_left(monkeypatch, capsys):
    with audit_display.progress(1300) as show:
        show(summary := Summary(judged=100, current=1000, seconds=120))
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic(): now + 31)  # noqa: B008
        show(summary)
    assert capsys.readouterr().err == "1,100 of 1,300 kernels, 50.0 a minute, 0:04:00 left\n"
    assert audit_display.plain("é\x1b[2J\n") == r"é\x1b[2J\n"


@pytest.mark.full
def test_memory_is_flat_from_1_000_to_100_000_rows(tmp_path):
    code = """
import os, resource, sys
from pathlib import Path
from audit.test_dispatch import items, run
os.fsync = lambda descriptor: None
for count in (1000, 100_000):
    source = lambda: (item.__class__(item.id, item.id, item.reference, "said = 'x' * 2000") for item in items(count))
    folder = Path(sys.argv[1], str(count))
    assert run(source(), folder).judged == run(source(), folder).current == count
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""
    said = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=stand_in.TESTS)
    few, many = map(int, said.split())
    assert many - few < 15  # MiB; the rows are 230
