import csv
import io
from pathlib import Path

import numpy as np
import pytest

import cbmtune
from cbmtune.cbm.evaluation.scoring import Prediction
from cbmtune.cbm.table_formats import to_latex
from cbmtune.tuning.report.sections import confusion
from cbmtune.tuning.report.source import HeldOut

LINES = """cells => cells.map((cell) => {
  const range = new Range();
  range.selectNodeContents(cell);
  return range.getClientRects().length;
})"""


@pytest.fixture
def run(local, make_data):
    space = {"model": "mvcbm", "training": "joint", "lr": {"log": [0.01, 0.1]}}
    local(space, data=make_data(), trials=3)
    return local.out


def test_the_confusion_table_is_at_the_threshold_of_the_trained_model(run, tmp_path):
    page = Path(cbmtune.report(run, tables=tmp_path / "tables", interventions=False)).read_text()
    card = cbmtune.train(run, out=tmp_path / "model").card
    rows = list(csv.DictReader(io.StringIO((tmp_path / "tables/confusion.csv").read_text())))
    rates = [card.evidence.rates[name] for name in ("specificity", "sensitivity")]
    assert [float(row["share right"]) for row in rows] == pytest.approx(rates)
    assert f"probability of {card.decision.threshold:.3f} up" in page
    changes = csv.DictReader(io.StringIO((tmp_path / "tables/interventions.csv").read_text()))
    wrong = [24 * (1 - rate) for rate in rates]
    assert [float(row["wrong before"]) for row in changes] == pytest.approx(wrong)
    for ending in ("csv", "md", "tex"):
        assert "Not corrected" in (tmp_path / f"tables/leaderboard.{ending}").read_text()
    assert "1 started from the published settings" in page and "2 came from Optuna" in page
    assert "concept bottleneck models" in page and "Klimiene" in page
    assert "α weighs the concept loss" in page and "too seldom" in page


def test_many_classes_name_their_commonest_mistake():
    labels = np.arange(200) % 20
    said = np.eye(20)[np.where(np.arange(200) == 3, 7, labels)] * 0.8 + 0.01
    held_out = HeldOut(tuple("abcdefghijklmnopqrst"), [labels], [Prediction(said, None)], False)
    text, table = confusion.blocks(held_out)
    assert "199 of 200" in text.text
    assert table.texts[3] == ["d", "10", "0.900", "h", "1"]


def test_a_wide_latex_table_goes_on_below_with_the_names_of_its_rows():
    rows = [["rank", "model", *"abcdefgh"], ["1", "coop-mean", *["0.123 ± 0.045"] * 8]]
    parts = to_latex(rows, [True, False, *[True] * 8]).decode().split(r"\par\medskip")
    assert [part.count("0.123") for part in parts] == [3, 3, 2]
    assert all("1 & coop-mean" in part for part in parts)


def test_a_long_latex_table_goes_on_under_its_header_and_long_cells_wrap():
    rows = [["concept", "cause"], *([f"c{n}", "none"] for n in range(100)), ["c", "a/b_c " * 60]]
    parts = to_latex(rows, [False, False]).decode().split(r"\par\medskip")
    assert [part.count("none") for part in parts] == [41, 41, 18]
    assert all("concept & cause" in part for part in parts)
    assert r"\parbox[t]{130pt}{\raggedright a/\allowbreak{}b\_\allowbreak{}c a/" in parts[-1]


def test_a_browser_sorts_tables_and_saves_figures_with_their_labels(run, chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**chromium)
        page = browser.new_page(offline=True, viewport={"width": 390, "height": 800})
        page.set_default_timeout(120_000)
        page.goto((run / "report.html").as_uri())
        table = page.locator("#table-leaderboard")
        column = table.locator("th").all_text_contents().index("lr") + 1
        for reverse in (False, True):
            table.locator(f"th:nth-child({column}) button").click()
            rates = [*map(float, table.locator(f"td:nth-child({column})").all_text_contents())]
            assert rates == sorted(rates, reverse=reverse) and len(set(rates)) > 1
        plot = page.locator("#curves .plot").first
        plot.locator(".js-line").first.wait_for(state="attached")
        plot.hover()
        bar, area = (plot.locator(own).first.bounding_box() for own in (".modebar", ".nsewdrag"))
        assert bar["y"] + bar["height"] <= area["y"]
        with page.expect_download() as download:
            plot.locator('[data-title="Download as SVG"]').click()
        assert download.value.suggested_filename == "curves-roc.svg"
        assert ">ROC<" in download.value.path().read_text()
        page.add_style_tag(content="td { padding-inline: 60px !important }")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert table.locator("table").bounding_box()["width"] == pytest.approx(690, abs=15)
        assert set(table.locator("td.number:not(:empty)").evaluate_all(LINES)) == {1}
