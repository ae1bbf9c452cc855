"""JSONL, Parquet and Hugging Face, with a column mapping."""

import gzip
import json
import os
import subprocess
import sys
import types

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelvet.audit.item import BadItem, Item, digest
from kernelvet.audit.sources import open_source, tables
from kernelvet.errors import UsageError
from kernelvet.source import MAX_BYTES

REFERENCE = "class Model:\n    pass  # é\n"


def row(number, **fields):
    return {"id": f"k{number}", "reference": REFERENCE, "candidate": f"n = {number}\n", "accepted": True} | fields


def item(number, **fields):
    return Item(**{"problem": digest(REFERENCE)[:12]} | row(number, **fields))


def lines(rows):
    return "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in rows)


def jsonl(folder, rows):
    path = folder / "rows.jsonl"
    path.write_text("".join((one if isinstance(one, str) else json.dumps(one)) + "\n" for one in rows))
    return str(path)


def parquet(path, rows, **options):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
    return str(path)


ROWS = [row(1), row(2, accepted=False), row(3, accepted=None)]
ITEMS = [item(1), item(2, accepted=False), item(3, accepted=None)]
SAVED = {
    "clean": lambda text: text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined files with a bom each": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "crlf in the code": lambda text: text.replace("\\n", "\\r\\n").encode(),
    "empty rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "code fence": lambda text: f"```jsonl\n{text}```\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "letter case": lambda text: text.replace('"reference"', '"Reference"').replace('"id"', '"ID"').encode(),
    "truths as words": lambda text: text.replace("true", '"TRUE"').replace("false", '"no"').encode(),
    "truths from pandas": lambda text: (
        text.replace("true", "1.0").replace("false", "0").replace("null", "NaN").encode()
    ),
}


@pytest.mark.parametrize("saved", SAVED)
def test_jsonl_as_it_is_really_saved_reads_the_same_twice(tmp_path, saved):
    (tmp_path / "rows.json").write_bytes(SAVED[saved](lines(ROWS)))
    source = open_source(str(tmp_path / "rows.json"))
    assert (list(source), list(source), source.count) == (ITEMS, ITEMS, 3)


def test_parquet_is_known_by_its_content(tmp_path):
    source = open_source(parquet(tmp_path / "rows", ROWS, row_group_size=2))
    assert (list(source), source.count) == (ITEMS, 3)


def test_shards_are_read_in_order_past_a_broken_one_and_the_audits_own_folder(tmp_path):
    parquet(tmp_path / "b" / "0.parquet", [row(3, id=None)])
    parquet(tmp_path / "a.parquet", ROWS[:2])
    (tmp_path / "ab.parquet").write_text("a pointer to a file that was never downloaded")
    parquet(tmp_path / "out" / "copy.parquet", ROWS)
    (tmp_path / "out" / "audit.json").write_text("{}")
    source = open_source(str(tmp_path))
    found = list(source)
    assert [one.id for one in found] == ["k1", "k2", "ab.parquet/row-1", "b/0.parquet/row-1"]
    assert "cannot be read as Parquet" in found[2].error and source.count == 4


def test_a_damaged_row_group_costs_only_its_rows(tmp_path):
    path = parquet(tmp_path / "rows.parquet", [row(n) for n in range(6)], row_group_size=2, use_dictionary=False)
    with open(path, "r+b") as file:
        file.seek(pyarrow.parquet.read_metadata(path).row_group(1).column(1).data_page_offset)
        file.write(b"\xff" * 16)
    found = list(open_source(path))
    assert [one.id for one in found] == ["k0", "k1", "row-3", "row-4", "k4", "k5"]
    assert "damaged" in found[2].error


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_mapping_follows_dotted_paths_in_any_letter_case(tmp_path, kind):
    rows = [{"Task": {"Code": REFERENCE, "n": 7}, "turns": [{"text": "x"}, {"text": "y"}], "meta.ok": "yes"}]
    path = jsonl(tmp_path, rows) if kind == "jsonl" else parquet(tmp_path / "rows.parquet", rows)
    columns = {"Reference": "task.code", "candidate": "TURNS.-1.text", "problem": "task.n", "accepted": "meta.ok"}
    assert list(open_source(path, columns=columns, entry="Fast")) == [Item("row-1", "7", REFERENCE, "y", "Fast", True)]


@pytest.mark.parametrize(
    ("bad", "name", "cause"),
    [
        ('{"id": "k2", "ref', "row-2", "line 2 is not JSON"),
        ("[1]", "row-2", "not a JSON object"),
        pytest.param("[" * 100_000, "row-2", "not JSON", id="deep"),
        (row(2, candidate=None), "k2", "the candidate is missing"),
        (row(2, candidate=" \n"), "k2", "the candidate is empty"),
        (row(2, reference=["x"]), "k2", "the reference is not text"),
        (row(2, candidate="a\0"), "k2", "the candidate is not text"),
        (row(2, candidate="é" * (MAX_BYTES // 2 + 1)), "k2", "limit of 2 MiB"),
        (row(2, accepted="perhaps"), "k2", "accepted is 'perhaps'"),
        (row(2, entry="a b"), "k2", "not the name of a class"),
        (row(2, id="k" * 301), "row-2", "limit of 300"),
    ],
)
def test_a_bad_row_is_recorded_and_the_reading_goes_on(tmp_path, bad, name, cause):
    first, second, third = open_source(jsonl(tmp_path, [row(1), bad, row(3)]))
    assert (first, second.id, third) == (item(1), name, item(3))
    assert cause in second.error


def test_a_line_at_the_limit_is_read_and_a_longer_one_is_one_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_LINE", len(json.dumps(row(1))))
    source = open_source(jsonl(tmp_path, [row(1), row(2, note="x" * 2**21), row(10, id="k1"), row(3)]))
    assert [type(one) for one in source] == [Item, BadItem, BadItem, Item] and source.count == 4


def test_bytes_of_another_encoding_are_not_guessed_at(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(lines([row(1)]).encode("cp1252") + lines([row(2)]).encode())
    assert list(open_source(str(tmp_path / "rows.jsonl"))) == [BadItem("row-1", "line 1 is not UTF-8 text"), item(2)]


def test_a_cut_off_archive_gives_its_rows_and_says_so(tmp_path):
    (tmp_path / "rows.gz").write_bytes(gzip.compress(lines(row(n) for n in range(2000)).encode())[:-500])
    *good, last = open_source(str(tmp_path / "rows.gz"))
    assert len(good) > 1000 and good == [item(n) for n in range(len(good))]
    assert f"past line {len(good)}" in last.error


@given(st.lists(st.sampled_from(["a", "A", "a#2", "a#2#2", "a#3", "row-1", "row-2", None, 1, "\ud800"]), min_size=1))
def test_no_id_shadows_another_and_added_rows_change_none(tmp_path_factory, names):
    folder, rows = tmp_path_factory.mktemp("ids"), [row(n, id=name) for n, name in enumerate(names)]
    found = list(open_source(jsonl(folder, rows)))
    assert len({one.id.encode() for one in found}) == len(rows)
    assert [one.candidate for one in found] == [one["candidate"] for one in rows]
    assert list(open_source(jsonl(folder, rows * 2)))[: len(rows)] == found


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(["id", "problem", "reference", "candidate", "entry", "accepted"]), _JSON))
def test_no_value_stops_the_reading(tmp_path_factory, fields):
    found = list(open_source(jsonl(tmp_path_factory.mktemp("any"), [row(1), row(2) | fields, row(3)])))
    assert (len(found), found[2]) == (3, item(3))


@pytest.mark.parametrize(
    ("rows", "arguments", "cause"),
    [
        ([], {}, "has no rows"),
        ([json.dumps(ROWS)], {}, "one object a line"),
        ([{"code": "x"}], {}, "no column 'reference' or 'candidate'; it has 'code'.*--column .*--preset .*drkernel"),
        (ROWS, {"columns": {"accepted": "ok"}}, "no column 'ok'; it has 'id'"),
        (ROWS, {"columns": {"candidate": "id.code"}}, "no column 'id.code'"),
        (ROWS, {"columns": {"kernel": "id"}}, "no field 'kernel'.*candidate"),
        (ROWS, {"preset": "other"}, "the presets are drkernel"),
        (ROWS, {"preset": "Sakana"}, "no column 'Level_ID'"),
        (ROWS, {"preset": "sakana", "columns": {"candidate": "id"}}, "drop it"),
        (ROWS, {"entry": "a.b"}, "not the name of a class"),
    ],
)
def test_misuse_is_refused_at_once(tmp_path, rows, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        open_source(jsonl(tmp_path, rows), **arguments)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="save it to a file"):
        open_source(str(tmp_path / "pipe"))


class Split:
    def __init__(self, name, rows):
        self.rows = rows
        self.info = types.SimpleNamespace(splits={name: types.SimpleNamespace(num_examples=len(rows))})

    def __iter__(self):
        for one in self.rows:
            if isinstance(one, Exception):
                raise one
            yield one


@pytest.fixture
def hub(monkeypatch, tmp_path):
    splits = {}

    def load_dataset(name, *, streaming):
        assert streaming
        return {split: Split(split, rows) for split, rows in {"some/kernels": splits}[name].items()}

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    monkeypatch.chdir(tmp_path)
    return splits


def test_every_split_of_a_hub_data_set_is_streamed(hub):
    hub.update(one=ROWS, two=[row(4, id=None)])
    source = open_source("some/kernels")
    assert (list(source), source.count) == ([*ITEMS, item(4, id="two/row-1")], 4)
    with pytest.raises(UsageError, match="does not load from Hugging Face"):
        open_source("some/other")


def test_a_broken_connection_marks_no_row_bad(hub):
    hub.update(train=[*map(row, range(150)), ConnectionError("reset")])
    source = open_source("some/kernels")
    with pytest.raises(UsageError, match=r"after 150 rows of train .*reset"):
        list(source)


@pytest.mark.parametrize("name", ["", "nothing", "data/rows.jsonl", "here/runs", "a/b/c"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(hub, name):
    os.mkdir("here")
    with pytest.raises(UsageError, match="does not exist"):
        open_source(name)


def test_without_datasets_the_error_names_the_extra(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match=r"kernelvet\[datasets\]"):
        open_source("some/kernels")


_READ = """
import re, sys
from kernelvet.audit.sources import open_source
count = sum(hasattr(item, "candidate") for item in open_source(sys.argv[1]))
assert "torch" not in sys.modules
print(count, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def peak_mib(path, count):
    read, kib = map(int, subprocess.check_output([sys.executable, "-c", _READ, path]).split())
    assert read == count
    return kib / 1024


def test_reading_imports_no_torch(tmp_path):
    assert peak_mib(jsonl(tmp_path, ROWS), 3)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "allowed"), [("jsonl", 4), ("parquet", 32)])
def test_memory_stays_flat_from_a_thousand_rows_to_a_hundred_thousand(tmp_path, kind, allowed):
    """The texts take 100 MB, in one row group, and the ids 30 MB. Parquet's buffers fill up to about 22 MB."""
    peaks = []
    for count in (1_000, 100_000):
        rows = [row(n, id=f"{n:0200}", candidate=digest(str(n)) * 16) for n in range(count)]
        path = jsonl(tmp_path, rows) if kind == "jsonl" else parquet(tmp_path / "p", rows, compression="none")
        peaks.append(peak_mib(path, count))
    assert peaks[1] - peaks[0] < allowed
