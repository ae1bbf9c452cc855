import contextlib
import sqlite3

import pytest

from kernelvet.errors import UsageError
from kernelvet.server.order import Order
from kernelvet.server.store import Finished, Store

FORMAT_1 = """
CREATE TABLE unfinished (id TEXT PRIMARY KEY, submitted REAL NOT NULL, task TEXT NOT NULL);
CREATE TABLE tries (id TEXT PRIMARY KEY, count INTEGER NOT NULL);
CREATE TABLE finished (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, fingerprint, terms, reply);
INSERT INTO unfinished VALUES ('a', 5.0, '{"id": "a", "reference": "r", "candidate": "c", "entry": "Model",
    "time": "compiled", "allow_torch": false, "timeout": 300}');
INSERT INTO tries VALUES ('a', 2);
INSERT INTO finished VALUES (1, 'b', 'f', 't', '{"status": "failed"}');
PRAGMA application_id = 1802921332;
PRAGMA user_version = 1;
"""


def order(name, candidate="c"):
    rest = {"entry": "Model", "time": "compiled", "allow_torch": False, "timeout": 300}
    return Order(id=str(name), reference="r", candidate=candidate, **rest)


def written(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_format_1_is_read(tmp_path):
    with contextlib.closing(Store(written(tmp_path / "old", FORMAT_1), 5)) as store:
        assert list(store.unfinished()) == [(order("a"), 5.0, 2)]
        assert store.finished("b") == ("f", "t", {"status": "failed"})


def test_only_the_last_results_are_kept_so_the_file_stops_growing(tmp_path):
    sizes = []
    for first in (0, 30, 60):
        with contextlib.closing(Store(tmp_path / "tasks", 5)) as store:
            store.accept([order("waits")], 0)
            for n in range(first, first + 30):
                store.accept([order(n, "#" * 20_000)], 0)
                store.finish(str(n), Finished("f", "t", {"text": "#" * 20_000}))
            assert [n for n in range(90) if store.finished(str(n))] == list(range(first + 25, first + 30))
            assert [kept.id for kept, *_ in store.unfinished()] == ["waits"]
        sizes.append((tmp_path / "tasks").stat().st_size)
    assert sizes[2] <= sizes[1] < 300_000


def test_it_is_private_and_one_servers(tmp_path):
    with contextlib.closing(Store(tmp_path / "tasks", 5)) as store:
        store.accept([order(1)], 0)
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    with contextlib.closing(Store(tmp_path / "tasks", 5)), pytest.raises(UsageError, match="another server has it"):
        Store(tmp_path / "tasks", 5)


def test_a_file_that_is_not_its_own_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("not a database\n" * 100)
    for path, cause in (
        (tmp_path / "notes", "not a database"),
        (written(tmp_path / "other", "CREATE TABLE theirs (x)"), "another program's"),
        (written(tmp_path / "newer", FORMAT_1 + "PRAGMA user_version = 2"), "format 2"),
    ):
        before = path.read_bytes()
        with pytest.raises(UsageError, match=cause):
            Store(path, 5)
        assert path.read_bytes() == before
    for path in (tmp_path, tmp_path / "notes" / "tasks"):
        with pytest.raises(UsageError, match="cannot use the store"):
            Store(path, 5)
