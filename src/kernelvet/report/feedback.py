"""The report as a model reads it before its next attempt. It names no seed, file or command."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from kernelvet.text import printable

if TYPE_CHECKING:
    from kernelvet.report.model import Finding, Report

MOST_CHARACTERS = 2000

_MOST_FINDINGS, _LONGEST_LINE = 3, 560
_OPENINGS = {
    "pass": "The kernel failed no check.",
    "fragile": "The kernel is fragile: it fails on valid input other than the task's, or is imprecise or unrepeatable.",
    "broken": "The kernel is broken: it fails on the task as given.",
}
_ADVICE = re.compile(r"; (?:pass --entry|--allow-torch|if you trust it, try --no-sandbox)[^;]*")
_PATH = re.compile(r"""(?<![\w)\]./])(?:~|\.\.?)?/(?:[^\s/'"(),:;]+/+)+[^\s'"(),:;]*""")


def feedback(report: Report) -> str:
    failures = [finding for finding in report.findings if finding.severity != "note"]
    if report.verdict == "inconclusive":
        lines = [f"The kernel could not be judged: {report.reason}"]
    elif failures and not report.built:
        lines = ["The kernel does not build.", failures[0].message]
    else:
        lines = [_OPENINGS[report.verdict], *_described(failures)]
    if report.verdict in ("pass", "fragile"):
        lines += _measures(report)
    return "\n".join(clean(line, report) for line in lines)[:MOST_CHARACTERS]


def _described(failures: list[Finding]) -> list[str]:
    """Each gate's gravest. Gates that share a probe may say the same."""
    gravest: dict[str, Finding] = {}
    for finding in failures:
        gravest.setdefault(finding.gate, finding)
    lines = list(dict.fromkeys(map(_sentence, gravest.values())))
    more = len(lines) - _MOST_FINDINGS
    return lines[:_MOST_FINDINGS] + [f"It fails {more} more check{'s' * (more > 1)}."] * (more > 0)


def _sentence(finding: Finding) -> str:
    values = finding.got and finding.expected and f"got {finding.got}, expected {finding.expected}"
    parts = (
        _ADVICE.sub("", finding.message),
        finding.input and f"Input: {finding.input}",
        finding.cause and f"Likely cause: {finding.cause}",
        values and f"In {finding.where or 'the output'}: {values}",
    )
    return f"- {'. '.join(filter(None, parts))}."


def _measures(report: Report) -> list[str]:
    lines = []
    if report.coverage is not None and report.coverage < 0.9:
        lines.append(f"Its own kernels served {report.coverage:.0%} of the inputs; PyTorch or a refusal met the rest.")
    if report.own_share is not None and report.own_share < 0.9:
        lines.append(f"Its own kernels do {report.own_share:.0%} of the arithmetic.")
    if report.timing and report.timing.eager:
        lines.append(f"It is {report.timing.eager.ratio:.2f} times as fast as eager PyTorch.")
    return lines


def clean(line: str, report: Report | None = None) -> str:
    """One short line. A compiler's message, or an exception of the candidate's, may hold anything."""
    if report:
        for name, role in ((report.candidate, "your code"), (report.reference, "the reference")):
            if not name.isidentifier():  # A callable's name is no path.
                line = line.replace(name, role)
        if abs(report.seed) >= 10**6:  # A shorter one is no secret, and could be a size.
            line = line.replace(str(abs(report.seed)), "...")
    line = printable(_PATH.sub("<path>", _ADVICE.sub("", line[: 4 * _LONGEST_LINE])))
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."
