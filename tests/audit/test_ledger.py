import contextlib
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
from audit.stand_in import SETTINGS, lines
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelvet.audit import store
from kernelvet.audit.item import Item, kept_as
from kernelvet.audit.ledger import Ledger
from kernelvet.audit.row import identity
from kernelvet.errors import UsageError

PRELUDE = """
import sys
from pathlib import Path
from kernelvet.audit.item import Settings
from kernelvet.audit.ledger import Ledger
def opened():
    return Ledger(Path(sys.argv[1]), Settings(device="cpu", seed=1, gates=("CMP-01",)))
"""


def row(name, value=0):
    return {"format": 1, "id": name, "value": value}


def opened(folder, settings=SETTINGS):
    return contextlib.closing(Ledger(folder, settings))


def write(folder, *rows):
    with opened(folder) as ledger:
        for each in rows:
            ledger.add(each)


def script(code, folder):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + code, folder], stdout=subprocess.PIPE, text=True)


@settings(max_examples=15)
@given(st.lists(st.lists(st.sampled_from(["a", "A", "", "\n", "\ud800", "\0b", "é"]), max_size=6), max_size=3))
def test_each_kernel_has_its_newest_row_and_no_other(runs):
    newest = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for run, names in enumerate(runs):
            with opened(folder) as ledger:
                for step, name in enumerate(names):
                    newest[name] = row(name, [run, step])
                    ledger.add(newest[name])
                    assert ledger.get(name) == newest[name]
                    assert list(store.rows(folder)) == list(newest.values())
                    assert [each["id"] for each in lines(folder)] == list(newest)
            assert lines(folder) == list(newest.values())


@pytest.mark.parametrize("name", [store.RESULTS, store.REPLACEMENTS])
@pytest.mark.parametrize("torn", [b"{", b'{"format": 1, "id": "a", "val', b'{"id": "\xc3', b"\0\0\0\0", b"\0\0\n"])
def test_a_torn_last_line_is_dropped(tmp_path, name, torn):
    write(tmp_path, row("a"))
    with (tmp_path / name).open("ab") as file:
        file.write(torn)
    assert list(store.rows(tmp_path)) == [row("a")]
    write(tmp_path, row("b"), row("a", 1))
    assert lines(tmp_path) == [row("a", 1), row("b")]


def test_a_file_as_an_editor_saves_it(tmp_path):
    write(tmp_path)
    (tmp_path / store.RESULTS).write_bytes(f"\ufeff{json.dumps(row('a'))}\r\n\r\n{json.dumps(row('b'))}".encode())
    with opened(tmp_path) as ledger:
        ledger.add(row("c"))
        assert [ledger.get(name) for name in "abc"] == list(store.rows(tmp_path)) == list(map(row, "abc"))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [("{oops", "line 1 .* is not a row"), ('{"format": 2, "id": "x"}', "format 2"), ('{"id": "x"}', "no format")],
)
def test_a_file_that_is_not_understood_is_left_alone(tmp_path, line, complaint):
    write(tmp_path)
    (tmp_path / store.RESULTS).write_text(text := f"{line}\n{json.dumps(row('a'))}\n")
    with pytest.raises(UsageError, match=complaint):
        list(store.rows(tmp_path))
    with pytest.raises(UsageError, match=complaint):
        write(tmp_path)
    assert (tmp_path / store.RESULTS).read_text() == text


def test_a_packed_folder_is_read_and_resumed(tmp_path):
    write(tmp_path, row("a"), row("b"))
    packed = gzip.compress((tmp_path / store.RESULTS).read_bytes())
    (tmp_path / store.RESULTS).unlink()
    (tmp_path / store.PACKED).write_bytes(packed[:-12])
    with pytest.raises(UsageError, match="cannot read"):
        write(tmp_path)
    (tmp_path / store.PACKED).write_bytes(packed)
    assert list(store.rows(tmp_path)) == [row("a"), row("b")]
    write(tmp_path, row("a", 1), row("c"))
    assert lines(tmp_path) == [row("a", 1), row("b"), row("c")]


def test_gates_and_profiles_grow_and_nothing_else_changes(tmp_path):
    write(tmp_path)
    with opened(tmp_path, replace(SETTINGS, gates=("EXC-01",), profiles=("paper",))) as ledger:
        assert ledger.settings == replace(SETTINGS, gates=("CMP-01", "EXC-01"), profiles=("paper",))
    for name, value in {"seed": 2, "device": "cuda", "allow_torch": True, "sandbox": False, "timeout": 1.0}.items():
        with pytest.raises(UsageError, match=f"{name} = .*, not {value}"):
            Ledger(tmp_path, replace(SETTINGS, **{name: value}))
    assert store.settings(tmp_path) == ledger.settings


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "settings": {}}', '{"format": 9, "settings": {}}'])
def test_bad_settings_are_named(tmp_path, text):
    (tmp_path / store.SETTINGS).write_text(text)
    with pytest.raises(UsageError, match=r"audit\.json"):
        store.settings(tmp_path)


def test_an_item_is_rebuilt_only_from_the_texts_that_were_judged(tmp_path):
    item = Item("a", "p", "\ufeffreference\r\n", "é\r", "Other", True)
    with opened(tmp_path) as ledger:
        ledger.add(stored := identity(item) | {"entry": "Other"}, item)
    assert store.item(tmp_path, stored) == item
    (tmp_path / kept_as(item.hashes["candidate"])).write_text("edited")
    assert store.item(tmp_path, stored) is None
    assert store.item(tmp_path, row("unreadable")) is None


def test_a_second_audit_is_refused_until_the_first_is_dead(tmp_path):
    code = "held = opened(); held.add({'format': 1, 'id': 'a', 'value': 0}); print(flush=True)\n"
    with script(code + "import time; time.sleep(600)", tmp_path) as first:
        try:
            first.stdout.readline()
            with pytest.raises(UsageError, match="another audit"):
                write(tmp_path, row("b"))
        finally:
            first.kill()
    write(tmp_path, row("c"))
    assert lines(tmp_path) == [row("a"), row("c")]


def test_kill_9_while_rows_are_added_replaced_and_merged(tmp_path):
    code = """
import random, time
while True:
    ledger = opened()
    for _ in range(3):
        name, value = str(random.randrange(40)), time.time_ns()
        ledger.add({"format": 1, "id": name, "value": value, "padding": "x" * 20000})
        print(name, value, flush=True)
    ledger.close()
"""
    finished, pauses = {}, random.Random(0)
    for _ in range(5):
        with script(code, tmp_path) as writer:
            said = writer.stdout.readline()
            time.sleep(pauses.uniform(0, 0.05))
            writer.kill()
            finished |= dict(line.split() for line in (said + writer.stdout.read()).split("\n")[:-1])
        found = list(store.rows(tmp_path))
        values = {each["id"]: each["value"] for each in found}
        assert len(values) == len(found)
        assert finished and all(values[name] >= int(value) for name, value in finished.items())
    write(tmp_path)
    assert lines(tmp_path) == found


@pytest.mark.parametrize("name", ["str(n)", "str(n % 3)"], ids=["adding", "replacing"])
def test_a_full_disk_loses_no_finished_row(tmp_path, name):
    code = f"""
import resource
from kernelvet.errors import UsageError
ledger = opened()
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
try:
    for n in range(1000):
        ledger.add({{"format": 1, "id": {name}, "value": n}})
except UsageError as error:
    print(n, error)
"""
    count, complaint = script(code, tmp_path).communicate()[0].split(" ", 1)
    assert f"cannot write to {tmp_path}: File too large" in complaint
    write(tmp_path)
    assert lines(tmp_path) == list({eval(name): row(eval(name), n) for n in range(int(count))}.values())


def test_a_disk_too_full_to_merge_on(tmp_path):
    code = """
from kernelvet.audit import store
from kernelvet.errors import UsageError
ledger = opened()
for n in range(30):
    ledger.add({"format": 1, "id": str(n), "value": "x" * 5000})
ledger.add({"format": 1, "id": "0", "value": "new"})
try:
    ledger.close()
except UsageError as error:
    print(error)
found = list(store.rows(ledger.folder))
print(len(found), found[0]["value"], *sorted(path.name for path in ledger.folder.iterdir()))
"""
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"', tmp_path]
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no private tmpfs")
    said = subprocess.run([*small, sys.executable, "-c", PRELUDE + code, tmp_path], capture_output=True, text=True)
    assert os.strerror(28) in said.stdout
    assert said.stdout.endswith("30 new .lock audit.json replacements.jsonl results.jsonl\n")
