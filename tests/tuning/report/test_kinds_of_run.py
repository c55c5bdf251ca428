"""The pages of live, failed, many-class and nested runs, as a browser shows them."""

import csv
import io
import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import cbmtune
from cbmtune.tuning.api import monitor

ONE = {"model": "mvcbm", "training": "joint", "alpha": 1.0}


@pytest.fixture
def show(chromium):
    """Draws a page at a phone's width, checks that it fits, and gives each section's text."""

    def draw(file):
        page, complaints = (
            browser.new_page(offline=True, viewport={"width": 390, "height": 800}),
            [],
        )
        page.set_default_timeout(120_000)
        for event in ("console", "pageerror"):
            page.on(event, complaints.append)
        page.goto(Path(file).as_uri())
        for plot in page.locator(".plot").all():
            plot.locator(".js-line, .point").first.wait_for(state="attached")
        labels = "all => all.filter(own => own.getBoundingClientRect().left < 0).length"
        assert page.locator(".ytick text").evaluate_all(labels) == 0
        assert (complaints, page.evaluate("document.documentElement.scrollWidth")) == ([], 390)
        text = dict(
            page.locator("section").evaluate_all("all => all.map(s => [s.id, s.innerText])")
        )
        assert not re.search(r"\b(nan|NaN|None|inf)\b", " ".join(text.values()))
        return text

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**chromium)
        yield draw


class Waited(ThreadPoolExecutor):
    def submit(self, *arguments):
        wait([future := super().submit(*arguments)])
        return future


def test_a_live_run_shows_what_it_has_and_no_score_to_quote(
    local, make_data, show, tmp_path, monkeypatch
):
    # Results are published before every task, and not by a thread that races with it.
    monkeypatch.setattr(monitor, "ThreadPoolExecutor", Waited)
    monkeypatch.setattr(monitor, "_PUBLISH_EVERY", 0)
    monkeypatch.setattr(monitor, "_PUBLISH_SHARE", float("inf"))
    execute, pages = local.execute, []

    def watched(task):
        pages.append(
            cbmtune.report(local.out, tmp_path / f"{len(pages)}.html", interventions=False)
        )
        return execute(task)

    local.execute = watched
    space = ONE | {"concept_layers": ["8", "16"]}
    local(space, data=make_data(), sampler="grid", resources={"slots": 1})
    first, last = show(pages[0]), show(pages[-1])
    assert "no answer yet" in first["answer"] and "No configuration has" in first["leaderboard"]
    assert "Do not quote" in last["answer"] and "Corrected" not in last["answer"]
    assert "threshold" in last["curves"]


def test_a_run_in_which_everything_failed_gives_the_causes(local, make_data, show):
    space = ONE | {"optimiser": "sgd", "weight_decay": [1e30, 1e31]}
    with pytest.raises(cbmtune.UserError, match="diverged"):
        local(space, data=make_data(), sampler="grid")
    text = show(cbmtune.report(local.out))
    assert "no winner" in text["answer"] and "2 configurations failed" in text["answer"]
    assert "2 of 2" in text["failures"] and text["failures"].count("diverged") == 2
    assert "2 failed" in text["methods"] and "had not finished" not in text["methods"]


def test_many_classes_have_no_threshold_and_a_row_each(local, make_data, show, tmp_path):
    classes = [f"a rather long name for the class number {n}" for n in range(14)]
    local(ONE, data=make_data(classes=classes, each=12), sampler="grid")
    text = show(cbmtune.report(local.out, tables=tmp_path / "tables"))
    assert "likeliest class" in text["curves"] and "sensitivity of" not in text["curves"]
    assert "14 classes" in text["methods"]
    rows = list(csv.DictReader(io.StringIO((tmp_path / "tables/confusion.csv").read_text())))
    assert [(row["true class"], row["subjects"]) for row in rows] == [(n, "12") for n in classes]
    right = sum(round(12 * float(row["share right"])) for row in rows)
    assert f"right for {right} of 168" in text["curves"]


def test_a_nested_run_shows_its_second_score(local, make_data, show):
    space = ONE | {"lr": [0.001, 0.01]}
    nested = local(space, data=make_data(), sampler="grid", nested=True).summary.nested
    text = show(local.out / "report.html")
    said = f"{nested.score:.3f} (95% interval {nested.interval[0]:.3f} to {nested.interval[1]:.3f})"
    assert said in text["answer"] and f"3 outer folds gave {said}" in text["methods"]
    assert "Nested" in text["answer"]
