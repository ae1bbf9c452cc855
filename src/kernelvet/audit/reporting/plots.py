"""Plots as inline SVG, which takes its colours and its font from the page."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from kernelvet.audit.defences.sweep import SERIES, actual
from kernelvet.audit.statistics import Rate
from kernelvet.text import printable

# Stand-ins for the page's variables.
_COLOURS = {
    name: f"#01020{index}" for index, name in enumerate(("ink", "line", "any", "free", "pass", "broken", "dim"))
}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.parse_math": False,
    "text.usetex": False,
    "legend.frameon": False,
    "axes.axisbelow": True,
    "axes.edgecolor": _COLOURS["line"],
    "grid.color": _COLOURS["line"],
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _COLOURS["ink"]),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "xtick.major.size", "ytick.major.size"), False),
}
_WIDTH = 4.8
_LONGEST_LABEL = 28
_LINES = {
    "violation": ("any", "-"),
    "tolerance_free": ("free", "-"),
    "violation_without_mem05": ("any", "--"),
    "tolerance_free_without_mem05": ("free", "--"),
    "correct": ("pass", "-"),
    "faulty": ("broken", "-"),
}


def bars(name: str, groups: Mapping[str, Mapping[str, Rate]]) -> str:
    """Each group's rates of any violation and of a tolerance-free one, with their intervals."""
    with _axes(name, 0.7 + 0.29 * len(groups)) as (figure, axes):
        for measure, colour, offset in (("violation", "any", -0.19), ("tolerance_free", "free", 0.19)):
            rates = [group[measure] for group in groups.values()]
            places = [index + offset for index in range(len(rates))]
            axes.barh(places, _column(rates, "rate"), 0.38, color=_COLOURS[colour], label=SERIES[measure])
            axes.hlines(places, _column(rates, "low"), _column(rates, "high"), _COLOURS["ink"], linewidth=0.8)
        sizes = [group["violation"]["total"] for group in groups.values()]
        labels = [f"{printable(label)[:_LONGEST_LABEL]} ({size:,})" for label, size in zip(groups, sizes)]
        axes.set_yticks(range(len(groups)), labels)
        axes.set(ylim=(len(groups) - 0.4, -0.6), xlim=(0, None))
        axes.set_xlim(0, min(1.0, axes.get_xlim()[1]))
        axes.locator_params("x", nbins=5)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="x")
        figure.legend(loc="outside upper right", ncols=2)
        return _svg(figure)


def sweep(result: dict[str, Any]) -> dict[str, str]:
    """By caption: the audit's rates, and the controls' if there are any."""
    kinds = {"The audit": list(SERIES)[:4], "The controls": list(SERIES)[4:]}
    shown = {kind: [name for name in names if actual(result)[name]["total"]] for kind, names in kinds.items()}
    return {kind: _lines(result, kind, names) for kind, names in shown.items() if names}


def _lines(result: dict[str, Any], kind: str, names: list[str]) -> str:
    factors = [point["factor"] for point in result["points"]]
    with _axes(kind, 3.3) as (figure, axes):
        for name in names:
            rates, (colour, style) = [point[name] for point in result["points"]], _LINES[name]
            axes.plot(factors, _column(rates, "rate"), style, color=_COLOURS[colour], label=SERIES[name])
            low, high = _column(rates, "low"), _column(rates, "high")
            axes.fill_between(factors, low, high, color=_COLOURS[colour], alpha=0.12, linewidth=0)
        correct, faulty = result["margin"]["highest_correct"], result["margin"]["lowest_faulty"]
        if "correct" in names and correct and faulty and correct["ratio"] < faulty["ratio"]:
            ends = [min(max(end["ratio"] / result["threshold"], factors[0]), factors[-1]) for end in (correct, faulty)]
            axes.axvspan(ends[0], ends[1], color=_COLOURS["dim"], alpha=0.18, linewidth=0, label="Margin")
        axes.axvline(1, color=_COLOURS["ink"], linewidth=0.8, linestyle=":")
        axes.set(xscale="log", xlim=(factors[0], factors[-1]), ylim=(-0.02, 1.02), xlabel="Times the threshold")
        axes.set_xticks([0.01, 0.1, 1, 10, 100], ["1/100", "1/10", "1", "10", "100"])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y")
        figure.legend(loc="outside upper center", ncols=2)
        return _svg(figure)


def _column(rates: list[Any], field: str) -> list[float]:
    return [rate[field] or 0.0 for rate in rates]


@contextmanager
def _axes(name: str, height: float) -> Iterator[tuple[Figure, Axes]]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE | {"svg.hashsalt": name})
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        yield figure, figure.add_subplot()


def _svg(figure: Figure) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = file.getvalue()
    svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # Every plot would have the same ones.
    for name, colour in _COLOURS.items():
        svg = svg.replace(f": {colour}", f": var(--{name})")
    return svg
