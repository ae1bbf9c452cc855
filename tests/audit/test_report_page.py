"""The page, in Chromium."""

import contextlib
import shutil

import pytest
from report_support import HOSTILE, audit, error, fault, hostile_rows, row

from kernelvet.audit.reporting import writing
from kernelvet.cli.defend_sweep import sweep

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

pytestmark = [pytest.mark.full, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")]

ROWS = [
    row("clean", fault("EXC-01", severity="note")),
    row("nan", fault("EXC-01", message="returns NaN for a number"), operation="softmax", text="def nan(): ..."),
    row("ragged", fault("CMP-03", 90.0), fault("MEM-05")),
    row("wrong", fault("CMP-03", 1e4, "broken"), operation="softmax"),
    error("unread", "the code is empty"),
]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, tmp_path):
    """Every visit must end with nothing in the console, and no request but the page's own."""

    @contextlib.contextmanager
    def opened(rows, texts=(), **options):
        sweep(audit(tmp_path, rows, texts))
        writing.write(tmp_path)
        address, complaints, requests = (tmp_path / "report.html").as_uri(), [], []
        with browser.new_context(**options) as context:
            page = context.new_page()
            page.on("console", lambda message: complaints.append(message.text))
            page.on("pageerror", complaints.append)
            page.on("request", lambda request: requests.append(request.url))
            page.goto(address)
            page.wait_for_selector(".kernel")
            yield page
        assert complaints == []
        assert requests == [address]

    return opened


def test_filters(visit):
    with visit(ROWS) as page:
        listed = page.locator(".kernel button")
        for chosen, names in [
            ({"verdict": "fragile"}, ["nan", "ragged"]),
            ({"verdict": "error"}, ["unread"]),
            ({"gate": "EXC-01"}, ["nan"]),  # A note is no failure.
            ({"operation": "softmax"}, ["nan", "wrong"]),
            ({"operation": "softmax", "gate": "CMP-03"}, ["wrong"]),
            ({"free": True}, ["nan", "ragged"]),
            ({"free": True, "gate": "CMP-03"}, []),  # Both must hold of one finding.
            ({"text": " NUMBER returns"}, ["nan"]),
            ({"text": "empty"}, ["unread"]),
            ({}, [one["id"] for one in ROWS]),
        ]:
            page.fill("[name=text]", chosen.get("text", ""))
            page.set_checked("[name=free]", chosen.get("free", False))
            for name in ("verdict", "gate", "operation"):
                page.select_option(f"[name={name}]", value=chosen.get(name, ""))
            expect(listed).to_have_text(names)
            expect(page.locator("#shown")).to_have_text(f"{len(names)} of 5 rows")


def test_a_row_opens_to_its_findings_its_replay_command_and_its_text(visit):
    with visit(ROWS, ["def nan(): ..."], permissions=["clipboard-read", "clipboard-write"]) as page:
        nan = page.get_by_role("button", name="nan", exact=True)
        nan.press("Enter")
        expect(page.locator(".finding p")).to_have_text("fragile [EXC-01] returns NaN for a number (tolerance-free)")
        page.get_by_role("button", name="Copy").click()
        expect(page.locator(".replay button")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == fault("EXC-01").replay
        page.get_by_text("The candidate").click()
        expect(page.get_by_text("def nan(): ...")).to_be_visible()
        nan.click()
        expect(page.locator(".detail")).to_have_count(0)
        page.get_by_role("button", name="wrong").click()
        expect(page.locator(".detail")).to_contain_text("does not hold this kernel's text")


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
def test_hostile_text_stays_text_and_inside_the_screen(visit, width, scheme):
    rows = [*hostile_rows(), row("x" * 300, fault("CMP-01", message="y" * 300))]
    with visit(rows, [HOSTILE], viewport={"width": width, "height": 800}, color_scheme=scheme) as page:
        for button in page.locator(".kernel button").all():
            button.click()
        page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
        for selector in (".kernel button", ".finding dd", ".replay pre", "pre.candidate"):
            assert page.locator(selector).first.text_content() == HOSTILE
        assert page.evaluate("[window.owned, document.images.length, document.scripts.length]") == [None, 0, 2]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        ink, label = page.evaluate(
            "[getComputedStyle(document.body).color, getComputedStyle(document.querySelector('svg text')).fill]"
        )
        assert label == ink
        assert (int(ink[4:].split(",")[0]) > 128) == (scheme == "dark")


def test_three_thousand_kernels_are_shown_a_hundred_at_a_time(visit):
    with visit([ROWS[index % 5] | {"id": f"kernel-{index}"} for index in range(3000)]) as page:
        expect(page.locator(".kernel")).to_have_count(100)
        page.get_by_role("button", name="Show more").click()
        expect(page.locator(".kernel button")).to_have_text([f"kernel-{index}" for index in range(200)])
        page.fill("[name=text]", "kernel-2999")
        expect(page.locator(".kernel")).to_have_count(1)
        expect(page.locator("#more")).to_be_hidden()
