"""report.html in a real browser."""

import json
import shutil
from xml.etree import ElementTree

import pytest
import torch

from commands import ROOT, samebits
from samebits import Result, find_difference
from samebits.core.bits.difference import picture_facts
from samebits.core.verdict import Outcome, Status
from samebits.jobs.receipt.page import report_html
from samebits.jobs.receipt.writer import ReceiptWriter

MARKUP = '</pre><script>document.title="run"</script><img src="x.png" onerror="document.title=1">{{ 7 * 7 }}\x1b\udc80'
FIRST_RECEIPT = ROOT / "tests/stored/receipt-1.json"


def pictured(actual, expected):
    return picture_facts("wrong", find_difference(actual, expected))["picture"]


def test_the_picture_shows_where_bits_differ():
    expected = torch.zeros(2, 32, 640)
    actual = expected.clone()
    actual[0, :2, 10:20], actual[1, 31, 639] = 1, 1
    picture = pictured(actual, expected)
    assert (picture["rows"], picture["columns"]) == (64, 640)
    assert list(picture["lines"]) == ["09" + "0" * 62, *["0" * 64] * 30, "0" * 63 + "1"]
    assert pictured(torch.tensor(1), torch.tensor(2))["lines"] == ("9",)
    assert "picture" not in picture_facts("another matter", find_difference(actual, expected[0]))


@pytest.fixture(scope="module")
def opened():
    """opened(path) gives the page, once it is known to have fetched nothing else."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("neither chromium nor google-chrome is on the path")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])

        def open_page(path):
            page, requests = browser.new_page(offline=True, viewport={"width": 420, "height": 800}), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            assert requests == [path.as_uri()]
            return page

        yield open_page


def test_a_failure_comes_first_with_its_picture_and_its_command(tmp_path, opened):
    (tmp_path / "mine.py").write_text(
        "import torch, samebits\n"
        "wrong = samebits.Subject(lambda device: lambda x: x.index_fill(1, torch.tensor([63]), 0),"
        " lambda rows, _: torch.ones(rows, 64), lambda x: x)"
    )
    run = samebits(tmp_path, "check", "mine.py", "--case", "reference", "--device", "cpu")
    page = opened(run.folder / "report.html")
    assert page.inner_text("h1") == "fail"
    assert page.eval_on_selector_all("body > [id]", "all => all.map(one => one.id)")[:2] == ["verdict", "fail"]
    assert page.inner_text("#fail .command") == run.receipt["checks"][0]["rerun"]
    whole, mark = (page.locator(selector).bounding_box() for selector in ("#fail svg", "#fail svg rect"))
    assert (mark["x"] - whole["x"]) / whole["width"] == pytest.approx(63 / 64, abs=0.01)
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_the_published_pass_shows_every_section(opened):
    page = opened(ROOT / "reports/published/report.html")
    assert page.inner_text("h1") == "pass"
    sections = page.eval_on_selector_all("section", "all => all.map(one => one.id)")
    assert [name for name in sections if name != "known"] == [
        "faults",
        "soak",
        "speed",
        "acceptance",
        "parity",
        "checks",
        "machine",
    ]
    page.click("#faults summary")
    assert "int4.zero_point_off_by_one" in page.inner_text("#faults")


def test_users_text_stays_text(tmp_path, opened):
    facts = {"fault": MARKUP, "caught_by": MARKUP, "case": MARKUP, "sites": {MARKUP: 1}, "unit": MARKUP}
    outcomes = [Outcome(MARKUP, MARKUP, status, MARKUP, MARKUP, facts=facts) for status in Status]
    ReceiptWriter(tmp_path).end(Result("check", MARKUP, outcomes, [MARKUP], {"machine": {"processor": MARKUP}}))
    page = opened(tmp_path / "report.html")
    assert page.title() == "fail: samebits check"
    assert page.locator("script, img").count() == 0
    assert '<img src="x.png" onerror="document.title=1">{{ 7 * 7 }}\\x1b\\udc80' in page.inner_text("#fail h3")
    assert "<script>" in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text


def test_a_receipt_of_the_first_format_has_a_page():
    assert b"NVIDIA H200" in report_html(json.loads(FIRST_RECEIPT.read_text()))
