"""From an audit's folder to its three reports, in one pass over the rows."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markdown_it import MarkdownIt

from kernelvet import files
from kernelvet._version import __version__
from kernelvet.audit import markup, store
from kernelvet.audit.outcomes import APART, reading
from kernelvet.audit.reporting import plots, wording
from kernelvet.audit.reporting.defended import defences
from kernelvet.audit.reporting.exporting import Export
from kernelvet.audit.reporting.listing import Listing
from kernelvet.audit.reporting.speed import Speeds
from kernelvet.audit.reporting.summary import Summary, Tally
from kernelvet.errors import UsageError

_MOST_BARS = 40


def write(folder: Path, baseline: Path | None = None, fail_on: str = "fragile") -> Summary:
    """`baseline` is KernelBench's times for the references; `fail_on` is for the files in its format."""
    tally, listing, speeds, export = Tally(), Listing(folder), Speeds(baseline), Export(fail_on)
    for row in store.rows(folder):
        with reading(row):
            for reader in (tally, listing, speeds, export):
                reader.add(row)
    if not any(tally.counts.values()):
        raise UsageError(f"the audit in {folder} has no rows yet")
    exported = {str(path): text for path, text in export.files()}
    summary = tally.summary() | {"speed": speeds.summary(), "exported": list(exported)}
    shown = defences(folder, summary)
    summary["defences"] = {defence.name: defence.result for defence in shown}
    context = {"summary": summary, "defences": shown, "name": folder.resolve().name}
    reports = {
        "report.json": json.dumps(summary, indent=1) + "\n",
        "report.md": _render("report.md", context),
        "report.html": _render("page.html", context | _page(summary, listing)),
    }
    for name, text in (reports | exported).items():
        files.write(folder / name, text.encode(errors="backslashreplace"))
    return summary


def _page(summary: Summary, listing: Listing) -> dict[str, Any]:
    templates = resources.files(__package__).joinpath("templates")
    script = templates.joinpath("page.js").read_text("utf-8")
    return {
        "style": templates.joinpath("page.css").read_text("utf-8"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "listing": listing,
        "plots": _plots(summary),
    }


def _plots(summary: Summary) -> dict[str, str]:
    by_gate = [(wording.gate_label(gate), rates) for gate, rates in summary["by_gate"].items()]
    groups = {"gate": sorted(by_gate, key=lambda pair: -(pair[1]["violation"]["rate"] or 0))}
    for scope in ("all_gates", "without_mem05"):
        groups[scope] = [(name, scopes[scope]) for name, scopes in summary["by_operation"].items()]
    judged = {name: [pair for pair in pairs if pair[1]["violation"]["total"]] for name, pairs in groups.items()}
    return {name: plots.bars(name, dict(pairs[:_MOST_BARS])) for name, pairs in judged.items() if pairs}


def _render(template: str, context: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelvet.audit.reporting"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"md": markup.escape, "from_markdown": _html, "plain": markup.plain}
    environment.filters |= {"percent": markup.percent, "interval": markup.interval}
    return environment.get_template(template).render(context, wording=wording, APART=APART, version=__version__)


def _html(markdown: str) -> str:
    reader = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["image", "link", "autolink"])
    html = str(reader.render(markdown))
    return html.replace("<table>", '<div class="scroll prose"><table>').replace("</table>", "</table></div>")
