import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelvet import UsageError
from kernelvet.rewards import secret


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (secret.VARIABLE, "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@given(st.binary(min_size=16), st.text(), st.integers(0, 10**6))
def test_a_seed_follows_the_secret_the_task_and_the_step(key, task, step):
    others = [(key + b"x", task, step), (key, task + "x", step), (key, task, step + 1)]
    assert secret.seed_for(key, task, step) not in {secret.seed_for(*other) for other in others}


def test_those_who_start_at_once_agree_on_one_private_file(home):
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        found = set(threads.map(lambda _: (together.wait(), secret.load())[1], range(8)))
    (path,) = (home / ".config/kernelvet").iterdir()
    assert found == {path.read_bytes().strip()} and path.stat().st_mode & 0o077 == 0


def test_the_variable_comes_first_and_must_be_long(home, monkeypatch):
    monkeypatch.setenv(secret.VARIABLE, "sixteen letters!\r\n")
    assert secret.load() == b"sixteen letters!" and not list(home.iterdir())
    monkeypatch.setenv(secret.VARIABLE, "42")
    with pytest.raises(UsageError, match="could be guessed"):
        secret.load()


def test_several_nodes_need_the_variable(home, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert secret.load()
    monkeypatch.setenv("WORLD_SIZE", "16")
    with pytest.raises(UsageError, match="several nodes"):
        secret.load()


def test_no_secret_is_kept_where_a_candidate_can_read(home, monkeypatch):
    (home / ".config").mkdir()
    monkeypatch.syspath_prepend(home / ".config")
    with pytest.raises(UsageError, match="a candidate could read"):
        secret.load()


def test_a_home_that_cannot_be_written_names_the_way_out(home):
    (home / ".config").touch()
    with pytest.raises(UsageError, match=f"cannot keep a secret.*{secret.VARIABLE}"):
        secret.load()
