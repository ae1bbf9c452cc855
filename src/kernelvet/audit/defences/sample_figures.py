"""What the labels say."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kernelvet.audit.defences.sample_draw import PASS, Entry
from kernelvet.audit.statistics import rate, wilson


def figures(entries: Sequence[Entry], population: Mapping[str, int], labeller: str) -> dict[str, Any] | None:
    """None if this labeller has given no label. An unsure failure counts as not real."""
    labelled = [(entry, entry["labels"][labeller]["label"]) for entry in entries if labeller in entry["labels"]]
    if not labelled:
        return None
    failures = [(entry, label) for entry, label in labelled if entry["gate"] != PASS]
    return {
        "failures": dict(Counter(label for _, label in failures)),
        "passes": dict(Counter(label for entry, label in labelled if entry["gate"] == PASS)),
        "real": rate((entry["problem"], label == "real") for entry, label in failures),
        "real_weighted": weighted([(entry["gate"], label == "real") for entry, label in failures], population),
    }


def weighted(observations: Sequence[tuple[str, bool]], population: Mapping[str, int]) -> dict[str, float] | None:
    """Each gate weighs as its failures in the audit do. The interval is Wilson's, for Kish's effective size."""
    if not observations:
        return None
    read = Counter(gate for gate, _ in observations)
    weights = [population[gate] / read[gate] for gate, _ in observations]
    share = sum(weight for weight, (_, real) in zip(weights, observations) if real) / sum(weights)
    low, high = wilson(share, sum(weights) ** 2 / sum(weight**2 for weight in weights))
    covered = sum(population[gate] for gate in read) / sum(n for gate, n in population.items() if gate != PASS)
    return {name: round(x, 8) for name, x in {"rate": share, "low": low, "high": high, "covered": covered}.items()}
