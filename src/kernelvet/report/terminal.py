"""The report as an engineer reads it. Findings look like compiler errors."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from kernelvet.report.model import Finding, GateResult, Report, Timing

_COLOURS = {
    "pass": "green",
    "note": "cyan",
    "fragile": "yellow",
    "fail": "red",
    "broken": "red",
    "skipped": "dim",
    "inconclusive": "magenta",
}
_MEANINGS = {
    "pass": "no gate failed",
    "fragile": "it fails away from the task as given, or is imprecise or not repeatable",
    "broken": "it fails on the task as given",
}


def show(report: Report, console: Console, verbose: bool = False) -> None:
    """Text from the candidate is only ever printed as `Text`, so it cannot act as markup."""
    findings = report.findings
    if report.coverage is None and (findings or report.reason) and not verbose:  # No probe ran.
        cause = findings[0].message if findings else str(report.reason)
        console.print(Text.assemble(_label(report.verdict), ": ", cause), soft_wrap=True)
        return
    for finding in findings if verbose else _distinct(findings):
        _show_finding(finding, console)
    console.print(_gate_table(report, verbose))
    console.print()
    for remark in report.remarks:
        console.print(Text(remark, "dim"))
    for waiver in report.waivers:
        console.print(Text.assemble(("waived", "bold yellow"), ": ", waiver))
    for label, line in _timing_lines(report.timing) if report.timing else ():
        console.print(Text.assemble((label, "bold"), ": ", line))
    coverage = "" if report.coverage is None else f"coverage {report.coverage:.0%}, "
    summary = f" ({coverage}{report.device}, seed {report.seed}, {report.seconds:.1f} s)"
    meaning = report.reason or _MEANINGS[report.verdict]
    console.print(Text.assemble(_label(report.verdict), ": ", meaning, (summary, "dim")))


def as_text(report: Report, verbose: bool = False) -> str:
    return _printed(lambda console: show(report, console, verbose))


def finding_as_text(finding: Finding) -> str:
    return _printed(lambda console: _show_finding(finding, console)).rstrip()


def _printed(draw: Callable[[Console], None]) -> str:
    buffer = io.StringIO()
    draw(Console(file=buffer, width=120, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _timing_lines(timing: Timing) -> list[tuple[str, str]]:
    if timing.candidate is None:
        return [("not timed", str(timing.reason))]
    lines = [("time", f"{timing.candidate.median:g} ms a call ({timing.hardware}, {timing.candidate.calls:,} calls)")]
    for name, over in (("eager", timing.eager), ("torch.compile", timing.compiled)):
        if over:
            interval = f"95% interval {over.low:.3g} to {over.high:.3g}"
            lines.append(("speedup", f"{over.ratio:.3g} over {name}, at {over.baseline.median:g} ms ({interval})"))
    return lines + [("timing", remark) for remark in timing.remarks]


def _label(word: str) -> Text:
    return Text(word, f"bold {_COLOURS[word]}")


def _distinct(findings: list[Finding]) -> list[Finding]:
    """Each gate's gravest failure, and each note once."""
    shown: dict[str, Finding] = {}
    seen = set()
    for finding in findings:
        if (finding.message, finding.input) not in seen:
            seen.add((finding.message, finding.input))
            shown.setdefault(finding.message if finding.severity == "note" else finding.gate, finding)
    return list(shown.values())


def _show_finding(finding: Finding, console: Console) -> None:
    free = " (tolerance-free)" if finding.tolerance_free and finding.severity != "note" else ""
    console.print(Text.assemble(_label(finding.severity), (f"[{finding.gate}]", "bold"), ": ", finding.message, free))
    rows = Table.grid(padding=(0, 2))
    rows.add_column(style="blue", min_width=8)
    rows.add_column(overflow="fold")
    names = (
        ("input",)
        if finding.severity == "note"
        else ("input", "where", "got", "expected", "cause", "smallest", "saved")
    )
    for name in names:
        if value := getattr(finding, name):
            rows.add_row(name, Text(value))
    if rows.row_count:
        console.print(Padding(rows, (0, 0, 0, 2), expand=False))
    if finding.replay and finding.severity != "note":
        console.print(Text.assemble(("  replay    ", "blue"), finding.replay), soft_wrap=True)
    console.print()


def _gate_table(report: Report, verbose: bool) -> Table:
    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for name, gate in report.gates.items():
        if gate.reason != "not selected":
            table.add_row(name, _label(gate.status), Text(gate.title), Text(_detail(gate, verbose), "dim"))
    return table


def _detail(gate: GateResult, verbose: bool) -> str:
    if gate.status == "skipped":
        return gate.reason or ""
    failed = sum(finding.severity != "note" for finding in gate.findings)
    parts = [f"{gate.probes} probe{'s' * (gate.probes != 1)}", *([f"{failed} failed"] if failed else [])]
    parts += [f"{dtype} {bits:g} bits" for dtype, bits in gate.measured.get("effective_bits", {}).items()]
    parts += [f"{k['registers']} registers, {k['shared_bytes']} B shared" for k in gate.measured.get("kernels", [])[:1]]
    if (share := gate.measured.get("pytorch_share")) is not None:
        parts.append(f"{share:.0%} of the arithmetic left to PyTorch")
    if gate.not_tried:
        parts.append(f"{len(gate.not_tried)} not tried")
    return "\n".join([", ".join(parts), *(f"  {line}" for line in gate.not_tried if verbose)])
