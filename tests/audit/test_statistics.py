import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelvet.audit.statistics import rate

CLUSTERS = st.lists(st.lists(st.booleans(), min_size=1, max_size=12), min_size=1, max_size=25)


def of(clusters):
    return rate((problem, hit) for problem, cluster in enumerate(clusters) for hit in cluster)


def ends(result):
    return result["low"], result["high"]


@pytest.mark.parametrize(
    ("count", "total", "expected"),  # Newcombe 1998, Statistics in Medicine 17, the score method
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0.0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_independent_kernels_get_wilsons_interval(count, total, expected):
    assert ends(of([[index < count] for index in range(total)])) == pytest.approx(expected, abs=1e-4)


def test_nothing_has_no_rate():
    assert rate([]) == {"count": 0, "total": 0, "problems": 0, "rate": None, "low": None, "high": None}


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(2, 30))
def test_copies_of_a_kernel_add_no_certainty(hits, copies):
    assert ends(of([[hit] * copies for hit in hits])) == pytest.approx(ends(of([[hit] for hit in hits])), abs=1e-7)


@given(CLUSTERS)
def test_the_interval_holds_the_rate_and_is_no_narrower_than_without_clusters(clusters):
    result, apart = of(clusters), of([[hit] for cluster in clusters for hit in cluster])
    assert result["count"] == sum(map(sum, clusters))
    assert 0 <= result["low"] <= apart["low"] <= result["rate"] <= apart["high"] <= result["high"] <= 1
    assert result["low"] < result["high"]


@given(CLUSTERS)
def test_passes_and_failures_mirror_each_other(clusters):
    result, mirrored = of(clusters), of([[not hit for hit in cluster] for cluster in reversed(clusters)])
    assert ends(result) == pytest.approx((1 - mirrored["high"], 1 - mirrored["low"]), abs=1e-7)


def coverage(problems, truth, correlation, draws, clustered=True):
    """Problems of uneven size, each with a rate of its own."""
    generator, covered, spread = np.random.default_rng(0), 0, 1 / correlation - 1
    for _ in range(draws):
        sizes = generator.geometric(1 / 8, problems)
        hits = generator.binomial(sizes, generator.beta(truth * spread, (1 - truth) * spread, problems))
        clusters = [[True] * hit + [False] * (size - hit) for hit, size in zip(hits.tolist(), sizes.tolist())]
        result = of(clusters if clustered else [[hit] for cluster in clusters for hit in cluster])
        covered += result["low"] <= truth <= result["high"]
    return covered / draws


def test_coverage_is_near_95_percent_where_ignoring_problems_loses_it():
    assert 0.92 <= coverage(100, 0.4, 0.4, 400) <= 0.98
    assert coverage(100, 0.4, 0.4, 100, clustered=False) < 0.75


@pytest.mark.parametrize("problems", [2, 5, 20, pytest.param(200, marks=pytest.mark.full)])
@pytest.mark.parametrize("truth", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("correlation", [0.05, 0.9])
def test_coverage_holds_with_few_problems_and_rare_outcomes(problems, truth, correlation):
    assert coverage(problems, truth, correlation, 300) >= 0.9
