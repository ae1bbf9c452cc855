"""The rows of our own audit open, and give the figures that the docs state."""

import json
import re
import shutil
import statistics

from support import ROOT

from kernelvet.audit import markup, store
from kernelvet.audit.defences import agreement, controls, sample_draw, sweep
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
    assert f"In all {len(result['disagreements'])} disagreements" in PAGE
    assert all(entry["explanation"] != agreement.UNEXPLAINED for entry in result["disagreements"])


def test_no_kernels_source_is_published():
    assert not any(store.item(FOLDER, row) for row in store.rows(FOLDER))


def test_the_page_states_the_controls_and_their_margin():
    trusted = list(store.rows(FOLDER / "controls"))
    assert f"{sum(row['verdict'] == 'pass' for row in trusted)} of {len(trusted)}, at" in PAGE
    negative = controls.negative_controls(FOLDER)["failed"]
    assert f"| {negative['count']} of {negative['total']}:" in PAGE
    highest = re.search(r"a correct control is (\S+)", sweep.markdown(sweep.compute(store.rows(FOLDER), trusted)))
    assert f"Correct controls reach {highest[1]}." in PAGE


def test_the_page_states_the_sample_and_the_rows_still_hold_its_verdicts():
    entries = json.loads((FOLDER / "defences" / "sample.json").read_bytes())["entries"]
    verdicts = {row["id"]: sample_draw.verdicts(row) for row in store.rows(FOLDER)}
    assert all(entry["gate"] in verdicts[entry["id"]] for entry in entries)
    labels = [entry["labels"]["model"]["label"] for entry in entries]
    passes = sum(entry["gate"] == sample_draw.PASS for entry in entries)
    assert f"{labels.count('real')} of {len(entries) - passes} failures are real" in PAGE
    assert f"Of {passes} passes, {labels.count('miss')} are misses" in PAGE
    shown = sum(entry["script"] == "reproduced" and entry["gate"] != sample_draw.PASS for entry in entries)
    assert f"{shown} of the {len(entries) - passes} failures' scripts" in PAGE


def test_the_page_states_the_speeds():
    rows = [json.loads(line) for line in (ROOT / "results" / "audit_speed_h200.jsonl").read_text().splitlines()]
    common = [row for row in rows if all(row["kernelvet_seconds"] + row["paper_seconds"])]
    totals = []
    for column in ("kernelvet_seconds", "paper_seconds"):
        counts = [sum(bool(row[column][run]) for row in rows) for run in (0, 1)]
        medians = [statistics.median(row[column][run] for row in common) for run in (0, 1)]
        totals.append(sum(counts))
        assert "| {} and {} | {:.1f} | {:.1f} and {:.1f} s |".format(*counts, sum(counts) / 4, *medians) in PAGE
    assert f"over the {len(common)} that all runs finished" in PAGE
    assert f"{totals[0] / totals[1]:.2f} times the paper's rate" in PAGE
