import csv
import io
import json
import math
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import optuna
import pytest
from markdown_it import MarkdownIt
from optuna.storages.journal import JournalFileBackend, JournalStorage
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

import cbmtune
from cbmtune.cbm.table_formats import csv_text, to_csv, to_latex, to_markdown
from cbmtune.cluster.storage.uris import open_store
from cbmtune.tuning.outputs.tensorboard import write_columns
from cbmtune.tuning.report.sections.compute import epochs_spent
from cbmtune.tuning.report.sections.importance import importance
from cbmtune.tuning.report.sections.roc import roc_and_precision
from cbmtune.tuning.state.leaderboard import read_leaderboard
from cbmtune.tuning.state.run import read_run

SECTIONS = [
    *("answer", "leaderboard", "variants", "history", "settings", "learning", "curves"),
    *("concepts", "effects", "interventions", "failures", "compute", "methods"),
]
SCRIPT = "</script><script>alert(1)</script>"
CLASSES = ("=1+1", "<b>a_b</b>", "$x$ 5% &amp; |")
CONCEPTS = (SCRIPT, "@size_mm")
ROWS = {
    "=SUM(A1) <i>": {"model": "mvcbm", "training": "joint", "alpha": [0.1, 1.0]},
    "007": {"model": "mvcbm", "training": "sequential", "concept_epochs": 2},
    "$box$ &lt;": {"model": "standard"},
    "wild": {"model": "coop", "optimiser": "sgd", "weight_decay": 1e30},
}
ONE = {"model": "mvcbm", "training": "joint", "alpha": 1.0}


class Page(HTMLParser):
    """The text of each section, without its figures."""

    def __init__(self, content):
        super().__init__()
        self.text, self.tag, self.section = {}, None, None
        self.feed(content)

    def handle_starttag(self, tag, attrs):
        self.tag = tag
        if tag == "section":
            self.section = dict(attrs)["id"]

    def handle_endtag(self, tag):
        if tag == "section":
            self.section = None

    def handle_data(self, data):
        if self.section and self.tag != "script":
            self.text[self.section] = self.text.get(self.section, "") + data


def read_page(run, **options):
    return Page(Path(cbmtune.report(run, **{"interventions": False} | options)).read_text()).text


@dataclass
class Swept:
    run: Path
    data: Path
    results: object


@pytest.fixture
def awkward(tmp_path, local):
    """A grid of named rows on three classes and a continuous concept, with names that bite."""
    random = np.random.default_rng(0)
    with (tmp_path / "table.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "label", *CONCEPTS])
        for number in range(54):
            level = 60 + 60 * (number % 3) + random.normal(0, 15)
            pixels = (level + random.normal(0, 30, (8, 8))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"{number:03}.png")
            writer.writerow([f"{number:03}", CLASSES[number % 3], int(level > 120), level / 7])
    data = tmp_path / "data"
    options = {"id": "id", "label": "label", "images": "{id}.png", "size": 8}
    cbmtune.import_data(tmp_path / "table.csv", out=data, concepts=list(CONCEPTS), **options)
    results = local(data=str(data), sampler="grid", rows=ROWS, metric="log_loss")
    return Swept(local.out, data, results)


def test_a_browser_draws_the_report_offline(awkward, chromium, tmp_path):
    from playwright.sync_api import sync_playwright

    complaints = []
    address = Path(cbmtune.report(awkward.run, tmp_path / "alone" / "page.html")).as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**chromium)
        page = browser.new_page(offline=True, viewport={"width": 400, "height": 800})
        page.set_default_timeout(120_000)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, complaints.append)
        page.on("request", lambda asked: asked.url == address or complaints.append(asked))
        page.goto(address)
        for plot in page.locator(".plot").all():
            plot.locator(".js-line, .point").first.wait_for(state="attached")
        drawn = page.locator("section:has(.main-svg)").evaluate_all("all => all.map(s => s.id)")
        assert drawn == [name for name in SECTIONS[:10] if name != "concepts"]
        legend = page.locator("#curves .key li").all_text_contents()
        assert sorted(legend) == sorted(CLASSES)
        ticks = page.locator("#variants .ytick").all_text_contents()
        assert sorted(ticks) == ["$box$ &lt; (reference)", "007", "=SUM(A1) <i>"]
        assert page.locator("#concepts td:first-child").all_text_contents() == list(CONCEPTS)
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        with page.expect_download() as download:
            page.locator("#concepts").get_by_text("CSV").click()
        rows = list(csv.DictReader(io.StringIO(download.value.path().read_text())))
    assert [row["concept"] for row in rows] == [SCRIPT, "'@size_mm"]
    assert complaints == []


def test_the_page_and_its_exports_say_what_ran(awkward, tmp_path):
    summary, tables, study = awkward.results.summary, tmp_path / "tables", tmp_path / "study.log"
    text = read_page(awkward.run, tables=tables, study=study)
    assert list(text) == SECTIONS
    assert f"Expect a log loss of about {summary.corrected:.2f}" in text["answer"]
    assert "diverged" in text["failures"] and "wild" in text["failures"]
    assert "flattered by selection" in text["curves"]
    assert "confidence" not in "".join(text.values())
    for fact in ("54 subjects", "3-fold", "a grid", "minus log loss", "1 failed", "batch128"):
        assert fact in text["methods"]
    assert f"torch {summary.versions['torch']}" in text["methods"]
    assert "Pruning" not in text["methods"]

    def table(name):
        return list(csv.DictReader(io.StringIO((tables / f"{name}.csv").read_text())))

    assert float(table("leaderboard")[0]["log loss"]) == pytest.approx(summary.raw)
    assert [row["model"] for row in table("metrics")] == ["'=SUM(A1) <i>", "007", "$box$ &lt;"]
    winner = awkward.results.leaderboard[0]
    mean = np.mean([float(row["AUROC"]) for row in table("concepts")])
    assert mean == pytest.approx(float(winner["concept_auroc"]))
    assert [bool(row["error"]) for row in table("concepts")] == [False, True]
    assert r"@size\_mm" in (tables / "concepts.tex").read_text()

    storage = JournalStorage(JournalFileBackend(str(study)))
    loaded = optuna.load_study(study_name=None, storage=storage)
    assert loaded.best_trial.user_attrs["id"] == summary.best_id
    assert loaded.best_value == pytest.approx(float(winner["objective"]))
    states = {trial.params["row"]: trial.state.name for trial in loaded.trials}
    assert list(states.values()) == ["COMPLETE", "COMPLETE", "PRUNED", "FAIL"]
    assert [trial.params.get("alpha") for trial in loaded.trials[:3]] == [0.1, 1.0, None]

    frames = cbmtune.frames(awkward.run)
    board = frames.leaderboard.set_index("id")
    assert set(board["row"]) == set(ROWS)
    kinds = board.dtypes[["rank", "alpha", "class_weights", "concept_layers"]]
    assert list(map(str, kinds)) == ["Int64", "float64", "boolean", "str"]
    means = frames.scores[frames.scores.chosen].groupby("id").log_loss.mean()
    assert means.to_dict() == pytest.approx(board.log_loss.dropna().to_dict())
    assert sorted(frames.predictions["id"]) == [f"{number:03}" for number in range(54)]

    shutil.rmtree(awkward.data)
    moved = read_page(awkward.run, interventions=True)
    assert "needs the data" in moved["concepts"]
    assert [moved[name] for name in ("leaderboard", "curves")] == [
        text["leaderboard"],
        text["curves"],
    ]


def test_the_driver_can_write_the_report_without_torch(local, make_data):
    local(ONE, data=make_data(), sampler="grid")
    assert "unchanged" in Page((local.out / "report.html").read_text()).text["interventions"]
    (local.out / "interventions.json").unlink()
    code = (
        "import sys; from cbmtune.tuning.report import *; run = read_run(sys.argv[1]);"
        "write_report(read_leaderboard(run), run.dataset());"
        "sys.exit(' '.join({'torch', 'sklearn', 'plotly.graph_objs'} & set(sys.modules)) or None)"
    )
    subprocess.run([sys.executable, "-c", code, local.out], check=True)
    assert "cbm-tune report" in Page((local.out / "report.html").read_text()).text["interventions"]

    assert "unchanged" in read_page(local.out, interventions=True)["interventions"]
    stored = json.loads((file := local.out / "interventions.json").read_text())
    assert "unchanged" in read_page(local.out)["interventions"]
    file.write_text(json.dumps(stored | {"id": "another"}))
    assert "not been computed" in read_page(local.out)["interventions"]

    with pytest.raises(cbmtune.UserError, match="is a folder"):
        cbmtune.report(local.out, study=local.out)


def test_a_live_run_on_s3_claims_no_more_than_it_knows(local, make_data, s3_uri, tmp_path):
    execute, pages = local.execute, []

    def watched(task):
        while not open_store(s3_uri).exists("summary.json"):  # Another thread is writing it.
            time.sleep(0.05)
        pages.append(read_page(s3_uri, out=tmp_path / "page.html", study=tmp_path / "study.log"))
        assert cbmtune.frames(s3_uri).predictions is None
        return execute(task)

    local.execute = watched
    space = ONE | {"concept_layers": ["8", "16"]}
    local(space, data=make_data(), sampler="grid", out=s3_uri, resources={"slots": 1})
    assert "no answer yet" in pages[0]["answer"]
    assert "Do not quote this number" in pages[-1]["answer"]
    assert "had not finished" in pages[-1]["methods"]
    assert "bright" in pages[-1]["concepts"]
    assert cbmtune.report(s3_uri, interventions=False) == f"{s3_uri}/report.html"


def test_a_run_of_references_has_no_winner(local, make_data):
    local({"model": "standard"}, data=make_data(), sampler="grid")
    text = read_page(local.out, interventions=True)
    assert list(text) == SECTIONS
    assert "no winner" in text["answer"] and "standard-mean" in text["leaderboard"]


def test_wide_predictions_are_read_and_a_missing_one_costs_no_fit(local, make_data, monkeypatch):
    monkeypatch.setattr("cbmtune.tuning.state.artifacts.WIDE", 0)
    local(ONE, data=make_data(), sampler="grid")
    assert "bright" in read_page(local.out)["concepts"]
    fits = sorted((local.out / "ledger").rglob("*"))
    next((local.out / "leaders").glob("*.npz")).unlink()
    assert "could not be read" in read_page(local.out)["concepts"]
    assert sorted((local.out / "ledger").rglob("*")) == fits


@pytest.mark.parametrize(("interval", "warns"), [([0.48, 0.9], True), ([0.52, 0.9], False)])
def test_the_answer_says_when_guessing_is_not_ruled_out(local, make_data, interval, warns):
    local(ONE, data=make_data(), sampler="grid")
    summary = json.loads((file := local.out / "summary.json").read_text())
    nested = {"score": 0.654, "interval": [0.55, 0.75], "folds": [0.6, 0.708]}
    summary |= {"corrected": 0.7, "interval": interval, "nested": nested}
    file.write_text(json.dumps(summary))
    text = read_page(local.out)
    assert ("does not show" in text["answer"]) == warns
    assert "0.654" in text["answer"] and "2 outer folds gave 0.654" in text["methods"]

    file.write_text(json.dumps(summary | {"best_id": "an earlier winner"}))
    assert "Do not quote" in read_page(local.out)["answer"]


def test_a_score_near_its_ceiling_is_not_rounded_to_it(local, make_data):
    local(ONE, data=make_data(), sampler="grid")
    summary = json.loads((file := local.out / "summary.json").read_text())
    file.write_text(json.dumps(summary | {"corrected": 0.9998, "interval": [0.9996, 0.9999]}))
    answer = read_page(local.out)["answer"]
    assert "about 0.9998" in answer and "99.98 times" in answer and "0.9996 and 0.9999" in answer


def test_a_finalist_is_named_as_one(local, make_data):
    local({"model": "coop", "epochs": 2}, data=make_data(), trials=1, finalists=1)
    assert read_page(local.out)["leaderboard"].count("coop-mean (fine-tuned)") == 1


def test_shared_stages_are_counted_once_and_hparams_has_its_columns(local, make_data):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    space = {"model": "mvcbm", "training": ["sequential", "joint"], "concept_epochs": 3}
    local(space | {"lr": [0.01, 0.02], "alpha": [1.0, 2.0]}, data=make_data(), sampler="grid")
    run = read_run(local.out)
    assert list(epochs_spent(read_leaderboard(run)).values()) == [3 * (6 * 4 + 3), 0, 3 * 3]

    write_columns(run)
    (events := EventAccumulator(str(local.out / "tensorboard"))).Reload()
    content = events.PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG]
    columns = metadata.parse_experiment_plugin_data(content)
    shown = {column.name: column.differs for column in columns.hparam_infos}
    assert (shown["variant"], shown["lr"], shown["alpha"]) == (True, True, False)
    (board := EventAccumulator(str(next((local.out / "tensorboard").glob("0000-*"))))).Reload()
    tags = [metric.name.tag for metric in columns.metric_infos]
    assert tags[:2] == ["best/objective", "best/auroc"]
    assert {tag for tag in board.Tags()["tensors"] if tag.startswith("best/")} == set(tags[:-2])


@pytest.mark.parametrize("decimals", [1, 6])
def test_the_curves_enclose_the_metrics(decimals):
    random = np.random.default_rng(0)
    truth = random.random(150) < 0.3
    scores = (truth + random.normal(size=150)).round(decimals)
    roc, precision = roc_and_precision(truth, scores).mean(1)
    assert roc == pytest.approx(roc_auc_score(truth, scores), abs=0.005)
    assert precision == pytest.approx(average_precision_score(truth, scores), abs=0.005)


def test_importance_finds_a_peak_and_gives_noise_next_to_nothing():
    random = np.random.default_rng(0)
    rate, idle = 10 ** random.uniform(-4, -2, (2, 60))
    objective = -((np.log10(rate) + 3) ** 2) + random.normal(0, 0.05, 60)
    assert importance(list(rate), objective, ordered=True) > 0.7
    assert importance(list(idle), objective, ordered=True) < 0.1
    assert importance(list("abcd" * 15), objective, ordered=False) < 0.1
    assert importance(list(rate), np.ones(60), ordered=True) == 0


TEXTS = [*CLASSES, SCRIPT, "'=1", "'a", "-1", "a\\|b", "*a* `b` [c](d) ~~e~~", "# https://a.b"]


def test_text_stays_text_in_csv_and_markdown():
    _, *cells = csv.reader(io.StringIO(to_csv([{"a": text} for text in TEXTS], ["a"]).decode()))
    assert not any(cell.startswith(("=", "+", "-", "@")) for (cell,) in cells)
    assert [csv_text(cell) for (cell,) in cells] == TEXTS
    assert to_csv([{"a": -1.5}, {"a": math.nan}], ["a"]) == b"a\n-1.5\nNaN\n"

    markdown = to_markdown([[text] for text in TEXTS], [False]).decode()
    parser = MarkdownIt().enable(["table", "strikethrough"])
    parts = [token.children for token in parser.parse(markdown) if token.type == "inline"]
    assert [[(p.type, p.content) for p in own] for own in parts] == [[("text", t)] for t in TEXTS]


def test_text_stays_text_in_latex():
    rows = [["a_b", "5% & $"], ["[1]--\\input{x}", "1 ± 2"]]
    assert to_latex(rows, [False, True]).decode().splitlines()[2:5] == [
        r"a\_b & 5\% \& \$ \\",
        r"\midrule",
        r"{[}1{]}-{}-\textbackslash{}input\{x\} & 1 $\pm$ 2 \\",
    ]
