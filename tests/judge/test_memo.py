import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelvet.judge import memo

HOST, DEVICE = 100, 50


@pytest.fixture(autouse=True, scope="module")
def small_budget():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memo, "BUDGET", memo.Budget(on_host=HOST, on_device=DEVICE))
        yield


def put(shelf, key, on_host=0, on_device=0):
    """Whether the value had to be made."""
    fresh = object()
    return shelf.get(key, lambda: fresh, lambda _: (on_host, on_device)) is fresh


def kept(shelf, keys):
    return [key for key in keys if not put(shelf, key)]


def test_the_entry_that_has_been_unused_longest_goes_first():
    shelf = memo.Shelf()
    assert [put(shelf, key, 40) for key in "abac"] == [True, True, False, True]
    shelf.trim()
    assert kept(shelf, "abc") == ["a", "c"]


@pytest.mark.parametrize("size", [(HOST - 5, 0), (0, DEVICE + 1)])
def test_a_large_entry_serves_its_probe_and_then_goes_in_place_of_the_small_ones(size):
    shelf = memo.Shelf()
    put(shelf, "small", 10, 10)
    assert put(shelf, "large", *size) and not put(shelf, "large")
    put(shelf, "next")
    assert kept(shelf, ["small", "large"]) == ["small"]


def test_a_full_device_costs_nothing_that_is_only_on_the_host():
    shelf = memo.Shelf()
    for key, size in {"a": (10, 0), "b": (0, 30), "c": (0, 30)}.items():
        put(shelf, key, *size)
    shelf.trim()
    assert kept(shelf, "abc") == ["a", "c"]


@given(st.lists(st.tuples(st.integers(0, 2 * HOST), st.integers(0, 2 * DEVICE)), max_size=12))
def test_what_is_left_fits_the_budget_and_clearing_frees_all_of_it(sizes):
    shelf = memo.Shelf()
    for key, size in enumerate(sizes):
        put(shelf, key, *size)
    shelf.trim()
    left = [sizes[key] for key in kept(shelf, range(len(sizes)))]
    assert sum(host for host, _ in left) <= HOST and sum(device for _, device in left) <= DEVICE
    shelf.clear()
    assert kept(shelf, range(len(sizes))) == []
    put(shelf, "whole", HOST, DEVICE)
    shelf.trim()
    assert kept(shelf, ["whole"]) == ["whole"]


def test_a_result_is_remembered_for_each_object_method_and_argument():
    calls = []

    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @memo.remembered
        def times(self, x, plus=0):
            calls.append(x)
            return self.factor * x + plus

        @memo.remembered
        def over(self, x):
            return x / self.factor

    two, three = Scaler(2), Scaler(3)
    assert [two.times(4), two.times(4), three.times(4), two.times(4, plus=1), two.over(4)] == [8, 8, 12, 9, 2]
    assert len(calls) == 3
