"""Tests of the rendered reports in headless Chromium."""

import io
import shutil
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from bids_app.qc.checks import QCCheck, QCStatus
from bids_app.reports.group import write_group_report
from bids_app.reports.participant import write_participant_report
from tests.conftest import skip_or_fail
from tests.reports import derivatives
from tests.reports.derivatives import MARKUP

pytestmark = pytest.mark.browser
REGIONS = derivatives.make_atlas_table(first=MARKUP)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Both pages, with markup in a region, a reason, a class and the target."""
    root = tmp_path_factory.mktemp("out") / "é and space"
    derivatives.add_participant(root, REGIONS)
    derivatives.add_scan(root, "dwi", "sub-01", REGIONS, [QCCheck(MARKUP, QCStatus.CHECK, MARKUP)])
    analysis = derivatives.add_analysis(root, REGIONS, classes=("control", MARKUP), target=MARKUP)
    return {
        "participant": write_participant_report(root, "sub-01"),
        "group": write_group_report(root, analysis),
    }


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        skip_or_fail("No chromium on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser, reports):
    """Open a page offline; afterwards, fail on any console message or external request."""
    context = browser.new_context(offline=True, viewport={"width": 1200, "height": 900})
    page, messages, requests = context.new_page(), [], []
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", messages.append)
    page.on("request", lambda request: requests.append(request.url))

    def open_level(level):
        page.goto(reports[level].as_uri())
        return page

    yield open_level
    context.close()
    pages = tuple(path.as_uri() for path in reports.values())
    assert messages == []
    assert [url for url in requests if not url.startswith(("data:", *pages))] == []


def locate_figure(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title)).first


def take_screenshot(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"), float)


@pytest.mark.parametrize("level", ["participant", "group"])
def test_report_markup_in_labels_is_escaped(open_report, level):
    page = open_report(level)
    assert MARKUP in page.locator("main").inner_text()
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 1
    assert page.title().endswith("connectomap")


@pytest.mark.parametrize("level", ["participant", "group"])
def test_report_figure_labels_are_not_clipped(open_report, level):
    clipped_labels = open_report(level).evaluate(
        """() => [...document.querySelectorAll("svg text")].filter((text) => {
          const a = text.getBoundingClientRect(), b = text.closest("svg").getBoundingClientRect();
          const overflow = Math.max(b.left - a.left, a.right - b.right, a.bottom - b.bottom);
          return text.textContent && overflow > 2;
        }).map((text) => text.textContent)"""
    )
    assert clipped_labels == []


def test_matrix_tooltip_on_hover_shows_regions_and_value(open_report):
    page, fc = open_report("participant"), derivatives.make_symmetric_matrix(12)
    matrix = locate_figure(page, "Functional connectome").locator("[data-matrix]")
    cell_size = matrix.bounding_box()["width"] / 12
    # The first row is the first left frontal region; the ninth, the first right temporal one.
    matrix.hover(position={"x": 8.5 * cell_size, "y": 0.5 * cell_size})
    assert page.locator("#tip").text_content() == (
        f"region1 ↔ {MARKUP}\nFC (Pearson r): {fc[1, 0]:.3g}"
    )
    assert page.locator("img").count() == 0


def test_matrix_tooltip_directed_reads_from_row_to_column(open_report, reports):
    page, maps = open_report("group"), np.load(reports["group"].with_name("bebop.npz"))["maps"]
    matrix = locate_figure(page, "Group maps").locator("[data-matrix]").first
    cell_size = matrix.bounding_box()["width"] / 12
    matrix.hover(position={"x": 1.5 * cell_size, "y": 0.5 * cell_size})
    pair, value = page.locator("#tip").text_content().split("\n")
    assert pair == "region1 → region7"
    assert value.endswith(f": {maps[0, 1, 7]:.3g}")


def test_figure_controls_on_input_change_image(open_report):
    page = open_report("participant")
    alignment = locate_figure(page, "Alignment with the anatomy")
    image, upper = alignment.locator("svg"), alignment.locator(".upper")
    bold = take_screenshot(image)
    alignment.get_by_role("slider").fill("0")
    anatomy = take_screenshot(image)
    alignment.get_by_role("button", name="Outlines").click()
    assert np.abs(bold - anatomy).mean() > 3
    assert np.abs(take_screenshot(image) - anatomy).mean() > 1
    alignment.get_by_role("button", name="Enlarge").click()
    assert image.bounding_box()["width"] == 2 * bold.shape[1]
    alignment.get_by_role("button", name="Flicker").click()
    for opacity in ("1", "0"):
        expect(upper).to_have_attribute("opacity", opacity, timeout=60_000)


def test_quality_table_on_input_sorts_filters_and_links(open_report):
    page = open_report("group")
    table = page.locator(".table", has_text="BOLD scans")
    assert table.locator("td.outlier").all_inner_texts() == ["0.540"]
    for sign in (1, -1):
        table.get_by_role("button", name="Mean FD").click()
        fd = [
            float(cell_value) for cell_value in table.locator("td:nth-child(3)").all_inner_texts()
        ]
        assert len(fd) == 40
        assert all(sign * (b - a) >= 0 for a, b in pairwise(fd))
    table.get_by_role("searchbox").fill("sub-01")
    assert table.locator("tbody tr:visible").count() == 1
    table.get_by_role("link", name="sub-01").click()
    expect(page.locator(":target h2")).to_contain_text("BOLD task-rest", timeout=60_000)
