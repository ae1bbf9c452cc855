import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report_support import GATES, HOSTILE, audit, embedded, error, fault, hostile_rows, judgement, row

from kernelvet.audit import markup
from kernelvet.audit.defences import agreement
from kernelvet.audit.reporting import listing, wording, writing
from kernelvet.audit.reporting.summary import Tally
from kernelvet.cli.defend_sweep import sweep
from kernelvet.cli.report import report
from kernelvet.errors import UsageError
from kernelvet.text import printable

ROWS = [
    row("a/pass", fault("CMP-01", 665.0, "note", free=True), paper=judgement({"CMP-01": True})),
    row("a/huge", fault("MEM-05"), standard=(False, True), paper=judgement({"CMP-01": False})),
    row("a/strides", fault("MEM-04", 90.0), fault("MEM-05"), accepted=None, paper=judgement({"CMP-01": None})),
    row("a/nan", fault("EXC-01"), skipped=["MEM-05"], paper=judgement({"EXC-01": True}, free=True)),
    row("b/wrong", fault("MEM-04", 1e4, "broken"), fault("CMP-03", 50.0), standard=(True, True), language="cuda"),
    row("b/unjudged", standard=(None, None), operation="scan", problem="b/wrong"),
    row("c/rejected", fault("CMP-01", severity="broken"), accepted=False),
    row("c/doubt", doubt="the judge ran out of memory"),
    row("c/constant", doubt="the task is degenerate", degenerate=True),
    error("c/unread", "the code is empty"),
]


def summarise(rows):
    tally = Tally()
    for one in rows:
        tally.add(one)
    return tally.summary()


def fraction(rate):
    return rate["count"], rate["total"]


def test_rates_are_over_kernels_with_a_verdict_that_their_source_did_not_reject():
    summary = summarise(ROWS)
    assert summary["counts"] == {"rows": 10, "rated": 6, "inconclusive": 1, "degenerate": 1, "rejected": 1, "errors": 1}
    counts = {scope: [rate["count"] for rate in rates.values()] for scope, rates in summary["rates"].items()}
    assert list(summary["rates"]["all_gates"]) == ["violation", "tolerance_free", "broken", "fragile"]
    assert counts == {"all_gates": [4, 3, 1, 3], "without_mem05": [3, 1, 1, 2], "paper_gates": [2, 1, 0, 2]}
    assert fraction(summary["only_mem05"]) == (1, 6)
    assert summary["only_mem05"]["problems"] == 5
    assert "1 inconclusive (14.3%), 1 more on degenerate tasks, 1 error, and 1 that" in wording.population(summary)


def test_what_was_skipped_is_neither_a_pass_nor_a_failure():
    summary = summarise(ROWS)
    assert fraction(summary["by_gate"]["MEM-05"]["violation"]) == (2, 5)
    assert fraction(summary["paper_profile"]["violation"]) == (2, 3)
    assert fraction(summary["paper_profile"]["tolerance_free"]) == (1, 3)
    assert fraction(summary["paper_profile"]["parts"]["CMP-01"]) == (1, 2)
    unrun = summarise([row("one", skipped=["MEM-05"])])
    assert "These gates judged no kernel: MEM-05." in wording.population(unrun)
    assert unrun["paper_profile"] is None
    assert "paper" not in unrun["against"]


def test_the_two_by_two_tables():
    against = summarise(ROWS)["against"]
    cells = ("both_pass", "only_we_fail", "only_they_fail", "both_fail", "skipped")
    assert against["standard/1e-2"]["all_gates"] == dict(zip(cells, (1, 3, 0, 1, 1)))
    assert against["standard/1e-4"]["all_gates"] == dict(zip(cells, (1, 2, 0, 2, 1)))
    assert against["standard/1e-4"]["without_mem05"] == dict(zip(cells, (1, 2, 1, 1, 1)))
    assert against["paper"]["all_gates"] == dict(zip(cells, (0, 1, 1, 1, 3)))
    assert wording.two_by_two(against["standard/1e-4"]).rows == [
        ["It passes", "1 (1)", "2 (2)"],
        ["It fails", "0 (1)", "2 (1)"],
    ]


def test_groups():
    summary = summarise(ROWS)
    found = {
        name: fraction(scopes["all_gates"]["violation"])
        for kind in ("by_source", "by_language", "by_operation")
        for name, scopes in summary[kind].items()
    }
    assert found == {"a": (3, 4), "b": (1, 2), "triton": (3, 5), "cuda": (1, 1), "matmul": (4, 5), "scan": (0, 1)}
    assert not summarise(row(f"{index}/kernel") for index in range(13))["by_source"]
    assert not summarise([row("a/one"), row("b/one"), row("bare")])["by_source"]


@given(st.lists(st.lists(st.tuples(st.sampled_from(GATES), st.sampled_from(["note", "fragile", "broken"])))))
def test_the_figures_agree_with_the_verdicts(kernels):
    rows = [row(str(i), *(fault(gate, severity=word) for gate, word in kernel)) for i, kernel in enumerate(kernels)]
    summary = summarise(rows)
    rates = summary["rates"]
    for verdict in ("broken", "fragile"):
        assert rates["all_gates"][verdict]["count"] == sum(one["verdict"] == verdict for one in rows)
    apart = rates["all_gates"]["violation"]["count"] - rates["without_mem05"]["violation"]["count"]
    assert apart == summary["only_mem05"]["count"]
    for scope in rates.values():
        assert scope["violation"]["count"] == scope["broken"]["count"] + scope["fragile"]["count"]


def test_a_rate_is_not_rounded_to_none_or_all():
    assert [markup.percent(share) for share in (0, 1e-5, 1 - 1e-5, 1)] == ["0.0%", "0.1%", "99.9%", "100.0%"]


@given(st.text(st.sampled_from("\\`*_[]()<>|&~#!;:/\n\x1b ax1") | st.characters()))
@example(HOSTILE)
def test_text_stays_text_in_markdown(text):
    table = markup.Table(["name", "count"], [[f"x{text}x", 1]]).markdown()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table)
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"]
    assert cells[2:] == [[("text", printable(f"x{text}x"))], [("text", "1")]]


def test_the_command_writes_three_reports_without_torch(tmp_path):
    audit(tmp_path, ROWS, ["pass"])
    script = "import sys; sys.modules['torch'] = None; from kernelvet.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "report", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"Any violation +66\.7% \(.*\) +50\.0% \(.*\) +33\.3%", done.stdout)
    defences = dict.fromkeys(("controls", "sweep", "agreement", "sample"))
    more = {"format": 1, "defences": defences, "speed": {"clocks": {}, "lack_baseline": 0}, "exported": []}
    assert json.loads((tmp_path / "report.json").read_text()) == summarise(ROWS) | more
    page, markdown = (tmp_path / "report.html").read_text(), (tmp_path / "report.md").read_text()
    assert page.count("Not run.") == markdown.count("Not run.") == 4
    assert page.count("<svg") == 3
    assert "MEM-05 large indices" in markdown
    data = embedded(page)
    assert [kernel["id"] for kernel in data["kernels"]] == [one["id"] for one in ROWS]
    assert data["texts"][data["kernels"][0]["candidate"]] == "pass"


def tags(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append(tag)
    parser.feed(html)
    return found


def test_hostile_text_adds_no_markup(tmp_path, capsys):
    folder = audit(tmp_path / "<img src=x>\x1b", hostile_rows(), [HOSTILE])
    sweep(folder)
    report(folder)
    assert "\x1b" not in capsys.readouterr().out
    page = (folder / "report.html").read_text()
    assert "img" not in tags(page)
    assert tags(page).count("script") == 2
    assert embedded(page)["kernels"][0]["findings"][0]["message"] == HOSTILE
    rendered = tags(MarkdownIt().enable("table").render((folder / "report.md").read_text()))
    assert not {"script", "img", "a", "em"} & set(rendered)
    assert rendered.count("h1") == 1


def test_a_sweep_is_plotted_and_is_marked_once_the_audit_has_moved_on(tmp_path):
    sweep(audit(tmp_path, ROWS))
    writing.write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert (page.count("<svg"), page.count("Not run.")) == (5, 3)
    assert "has changed since" not in page
    writing.write(audit(tmp_path, ROWS[-1:]))
    assert "has changed since" in (tmp_path / "report.md").read_text()
    assert "No kernel counts in the rates" in (tmp_path / "report.html").read_text()


def test_a_defence_is_shown_in_its_own_words(tmp_path, monkeypatch):
    monkeypatch.setattr(writing.plots, "bars", lambda name, groups: "")
    disputed = row(HOSTILE)
    disputed["judgements"]["kernelbench"] = judgement({"1e-4": True})
    result = agreement.compute([disputed])
    (audit(tmp_path, [disputed]) / "defences").mkdir()
    (tmp_path / "defences" / "agreement.json").write_text(json.dumps(result))
    assert writing.write(tmp_path)["defences"]["agreement"] == result
    assert agreement.markdown(result) in (tmp_path / "report.md").read_text()
    shown = re.search(r'(?s)<article id="agreement">.*?</article>', (tmp_path / "report.html").read_text())[0]
    assert "&lt;/script&gt;" in shown
    assert {"table", "script", "img", "a"} & set(tags(shown)) == {"table"}


@pytest.mark.parametrize(
    ("limit", "value", "kernels", "texts", "said"),
    [
        ("MOST_KERNELS", 2, 2, 3, "The other 1 are in results.jsonl"),
        ("MOST_ROW_BYTES", 1, 1, 2, "The other 2 are in results.jsonl"),
        ("MOST_TEXT_CHARACTERS", 45, 3, 3, "The text of 1 kernel is left out"),
        ("LONGEST_TEXT", 15, 3, 2, "The text of 2 kernels is left out"),
    ],
)
def test_the_page_says_what_it_leaves_out(tmp_path, monkeypatch, limit, value, kernels, texts, said):
    monkeypatch.setattr(listing, limit, value)
    monkeypatch.setattr(writing.plots, "bars", lambda name, groups: "")
    sources = ["x" * length for length in (10, 20, 30)]
    summary = writing.write(audit(tmp_path, [row(text, text=text) for text in sources], sources))
    page = (tmp_path / "report.html").read_text()
    assert (len(embedded(page)["kernels"]), len(embedded(page)["texts"])) == (kernels, texts)
    assert said in page
    assert summary["counts"]["rated"] == 3


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("results.jsonl", "", "has no rows yet"),
        ("results.jsonl", '{"format": 1, "id": "bare"}\n', "the row 'bare' is not as an audit writes it"),
        ("defences/sweep.json", '{"format": 1, "poi', "run `kernelvet defend sweep` again"),
        ("defences/sweep.json", '{"format": 1}', "run `kernelvet defend sweep` again"),
        ("defences/sweep.json", '{"format": 99}', "has format 99"),
    ],
)
def test_a_damaged_folder_is_refused_and_keeps_its_last_report(tmp_path, name, text, said):
    (audit(tmp_path, ROWS) / "defences").mkdir()
    (tmp_path / name).write_text(text)
    (tmp_path / "report.html").write_text("earlier")
    with pytest.raises(UsageError, match=said):
        report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "earlier"


def test_a_report_that_cannot_be_written_names_the_file_and_leaves_no_draft(tmp_path):
    (audit(tmp_path, ROWS[-1:]) / "report.json").mkdir()
    with pytest.raises(UsageError, match=r"cannot write .*report\.json"):
        report(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.json", "results.jsonl"]


@pytest.mark.full
def test_a_hundred_thousand_rows(tmp_path):
    rows = (ROWS[index % 10] | {"id": f"a/{index}", "problem": str(index // 30)} for index in range(100_000))
    script = (
        "import pathlib, sys; from kernelvet.cli.report import report; report(pathlib.Path(sys.argv[1]));"
        "print(pathlib.Path('/proc/self/status').read_text())"
    )
    done = subprocess.run([sys.executable, "-c", script, audit(tmp_path, rows)], capture_output=True, text=True)
    assert "over 60,000 kernels" in done.stdout
    assert int(re.search(r"VmHWM:\s*(\d+) kB", done.stdout)[1]) < 300_000
    assert len(embedded((tmp_path / "report.html").read_text())["kernels"]) == listing.MOST_KERNELS
