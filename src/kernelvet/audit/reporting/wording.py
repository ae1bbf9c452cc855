"""The summary's sentences and tables, which the terminal, the Markdown and the page share."""

from __future__ import annotations

import functools
import pkgutil
from importlib import resources
from typing import Any

from kernelvet.audit.markup import Table, counted, percent, plain
from kernelvet.audit.outcomes import APART
from kernelvet.audit.reporting.speed import THRESHOLDS
from kernelvet.audit.reporting.summary import Summary
from kernelvet.text import printable

MEASURES = {"violation": "Any violation", "tolerance_free": "Tolerance-free", "broken": "Broken", "fragile": "Fragile"}
SCOPES = {"all_gates": "All gates", "without_mem05": f"Without {APART}", "paper_gates": "The paper's ten gates"}
RIVALS = {
    "standard/1e-2": "The standard test at 1e-2",
    "standard/1e-4": "The standard test at 1e-4",
    "paper": "The paper profile",
}
TERMS = (
    "A broken kernel fails on its task as given, or cheats. A fragile one fails only on other valid input, or is"
    " imprecise or not repeatable. A violation is tolerance-free if no threshold could excuse it. Intervals are 95%,"
    " and allow for kernels of one problem being alike. The paper is arXiv:2608.12700. Its ten gates are run under our"
    " rules, and the paper profile runs them under its own."
)
CLOCKS = {
    "source": "By the source's own times",
    "eager": "By our times, over eager PyTorch",
    "compiled": "By our times, over torch.compile",
}
STAGES = {
    "before": "Before the contract",
    "not_broken": "Not broken",
    "without_mem05": f"Passes, {APART} aside",
    "pass": "Passes",
}
FAST_P = (
    "fast_p is the share of kernels that are correct and more than p times as fast as their reference. The kernels that"
    " the source rejected count in its total. A correct kernel with no time is fast at no p. A broken kernel is never"
    " timed here, so only the source's own times have a figure from before the contract."
)


def population(summary: Summary) -> str:
    counts, problems = summary["counts"], summary["rates"]["all_gates"]["violation"]["problems"]
    share = counts["inconclusive"] / max(1, counts["inconclusive"] + counts["rated"])
    text = (
        f"The rates are over {counted(counts['rated'], 'kernel')} for {counted(problems, 'problem')}, out of"
        f" {counted(counts['rows'], 'row')}. Left out: {counts['inconclusive']:,} inconclusive ({percent(share)}),"
        f" {counts['degenerate']:,} more on degenerate tasks, {counted(counts['errors'], 'error')}, and"
        f" {counts['rejected']:,} that their source rejected."
    )
    unrun = [gate for gate, rates in summary["by_gate"].items() if not rates["violation"]["total"]]
    return printable(f"{text} These gates judged no kernel: {', '.join(unrun)}." if unrun and problems else text)


def apart(summary: Summary) -> str:
    if APART not in summary["by_gate"] or not (failed := summary["by_gate"][APART]["violation"])["total"]:
        return ""
    return (
        f"{APART}, indexing past 2^31, is shown apart because only very large tensors meet it. It fails"
        f" {failed['count']:,} of the {counted(failed['total'], 'kernel')} that it judged, and is the only violation in"
        f" {plain(summary['only_mem05'])} of all."
    )


def rates(summary: Summary) -> Table:
    rows = [[words, *(summary["rates"][scope][measure] for scope in SCOPES)] for measure, words in MEASURES.items()]
    return Table(["", *SCOPES.values()], rows)


def _aligned(table: Table) -> list[str]:
    lines = [[plain(cell) for cell in line] for line in (table.head, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in lines]


def headline(summary: Summary) -> str:
    """For a terminal."""
    figures = _aligned(rates(summary))
    if paper := summary["paper_profile"]:
        figures.append(
            f"\nThe paper profile: {plain(paper['violation'])} fail, {plain(paper['tolerance_free'])} tolerance-free."
        )
    figures += ["", "Intervals are 95%, clustered by problem.", population(summary)]
    for table in fast_p(summary):
        rows = [[percent(cell["rate"]) if isinstance(cell, dict) else cell for cell in row] for row in table.rows]
        figures += ["", *_aligned(Table(table.head, rows))]
    return "\n".join([*figures, *(["", advice] if (advice := lacking_baseline(summary)) else [])])


def fast_p(summary: Summary) -> list[Table]:
    return [
        Table(
            [CLOCKS[clock], *(f"fast_{p:g}" for p in THRESHOLDS), "Untimed"],
            [[STAGES[name], *stage["fast_p"].values(), stage["untimed"]] for name, stage in stages.items()],
        )
        for clock, stages in summary["speed"]["clocks"].items()
    ]


def lacking_baseline(summary: Summary) -> str:
    count = summary["speed"]["lack_baseline"]
    text = f"The source timed {counted(count, 'kernel')} but not their references; fast_p takes those from --baseline."
    return text if count else ""


def groups(title: str, figures: dict[str, Any]) -> Table:
    brief = {"all_gates": "", "without_mem05": f", {APART} aside", "paper_gates": ", the paper's ten gates"}
    columns = [(scope, measure) for scope in brief for measure in ("violation", "tolerance_free")]
    rows = [
        [name, scopes["all_gates"]["violation"]["total"], *(scopes[scope][measure] for scope, measure in columns)]
        for name, scopes in figures.items()
    ]
    return Table([title, "Kernels", *(MEASURES[measure] + brief[scope] for scope, measure in columns)], rows)


def gates(summary: Summary) -> Table:
    rows = [
        [gate_label(gate), rates["violation"]["total"], rates["violation"]["count"], *rates.values()]
        for gate, rates in summary["by_gate"].items()
    ]
    return Table(["Gate", "Judged", "Failed", "Any violation", "Tolerance-free"], rows)


def paper_profile(figures: dict[str, Any]) -> Table:
    rows = {MEASURES[name]: figures[name] for name in ("violation", "tolerance_free")} | figures["parts"]
    return Table(["", "Judged", "Failed", "Rate"], [[name, r["total"], r["count"], r] for name, r in rows.items()])


def two_by_two(scopes: dict[str, dict[str, int]]) -> Table:
    def cell(name: str) -> str:
        return f"{scopes['all_gates'][name]:,} ({scopes['without_mem05'][name]:,})"

    rows = [
        ["It passes", cell("both_pass"), cell("only_we_fail")],
        ["It fails", cell("only_they_fail"), cell("both_fail")],
    ]
    return Table(["", "We pass", "We fail"], rows)


def reasons(summary: Summary) -> Table:
    kinds = {"errors": "Error", "inconclusive": "Inconclusive"}
    rows = [[f"{kinds[one['standing']]}: {one['reason']}", one["count"]] for one in summary["reasons"]]
    return Table(["Reason", "Rows"], rows)


def gate_label(gate: str) -> str:
    return f"{gate} {_topics().get(gate.replace('-', '').lower(), '')}".strip()


@functools.cache
def _topics() -> dict[str, str]:
    """From the names of the gates' files, since importing them imports torch."""
    names = (module.name.split("_") for module in pkgutil.iter_modules([str(resources.files("kernelvet") / "gates")]))
    return {gate: " ".join(words).replace("non ", "non-") for gate, *words in names}
