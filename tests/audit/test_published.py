"""The rows of our own audit open, and give the figures that the docs state."""

import re
import shutil

from support import ROOT

from kernelvet.audit import markup, store
from kernelvet.audit.defences import agreement, controls, sweep
from kernelvet.audit.reporting.writing import write

FOLDER = ROOT / "results" / "audit_h200"
PAGE = (ROOT / "docs" / "audit-results.md").read_text()


def test_the_page_states_the_reports_rates(tmp_path):
    summary = write(shutil.copytree(FOLDER, tmp_path / "audit"))
    assert f"Over {summary['counts']['rated']:,} kernels" in PAGE
    assert markup.plain(summary["rates"]["all_gates"]["broken"]) in PAGE
    for rates in (*summary["rates"].values(), summary["paper_profile"]):
        assert f"| {markup.plain(rates['violation'])} | {markup.plain(rates['tolerance_free'])} |" in PAGE


def test_the_page_states_the_agreement():
    result = agreement.compute(store.rows(FOLDER))
    assert f"{result['agreement']['count']:,} of {result['compared']:,}" in PAGE


def test_no_kernels_source_is_published():
    assert not any(store.item(FOLDER, row) for row in store.rows(FOLDER))


def test_the_page_states_the_controls_and_their_margin():
    trusted = list(store.rows(FOLDER / "controls"))
    assert f"{sum(row['verdict'] == 'pass' for row in trusted)} of {len(trusted)}, at" in PAGE
    negative = controls.negative_controls(FOLDER)["failed"]
    assert f"| {negative['count']} of {negative['total']}:" in PAGE
    highest = re.search(r"a correct control is (\S+)", sweep.markdown(sweep.compute(store.rows(FOLDER), trusted)))
    assert f"Correct controls reach {highest[1]}." in PAGE
