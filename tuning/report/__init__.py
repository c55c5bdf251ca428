"""`report`: a run as one page that needs no network.

Sections are plain data (`blocks.py`), and the browser draws their figures. Writing the page
therefore imports neither torch nor a plotting stack.
"""

from pathlib import Path

from cbmtune.cluster.errors import StorageError, UserError
from cbmtune.cluster.storage.uris import open_file, open_store
from cbmtune.datasets.dataset import Dataset
from cbmtune.tuning.report.blocks import Table
from cbmtune.tuning.report.rendering import render, sections_of
from cbmtune.tuning.report.sections import interventions as intervention_section
from cbmtune.tuning.report.source import Source
from cbmtune.tuning.state.leaderboard import Leaderboard, read_leaderboard
from cbmtune.tuning.state.run import read_run
from cbmtune.tuning.state.summary import SUMMARY, read_summary

REPORT = "report.html"


def write_report(leaderboard: Leaderboard, dataset: Dataset) -> None:
    """Write the page of a run whose results have just been published."""
    store = leaderboard.run.store
    source = Source(leaderboard, read_summary(store), dataset)
    store.write(REPORT, render(source, sections_of(source)))


def report(
    run: str | Path,
    out: str | Path | None = None,
    *,
    tables: str | Path | None = None,
    study: str | Path | None = None,
    interventions: bool = True,
    trust: bool = False,
) -> str:
    """Write the page of a run, live or finished, and give its location.

    It goes to `out`, or else into the run. `tables` is a folder for every table as CSV, Markdown
    and LaTeX, and `study` a file for optuna-dashboard. `interventions` computes missing curves.
    """
    stored = read_run(run)
    store, name = (stored.store, REPORT) if out is None else open_file(out)
    journal = None if study is None else open_file(study)
    folder = None if tables is None else open_store(tables)
    if not stored.store.exists(SUMMARY):
        raise UserError(f"{stored.store.uri} has no results yet. Try again once its sweep runs.")
    source = Source.read(read_leaderboard(stored), read_summary(stored.store))
    if interventions:
        source = intervention_section.with_curves(source, trust)
    sections = sections_of(source)
    if folder:
        for table in (b for s in sections for b in s.blocks if isinstance(b, Table)):
            for export in table.exports():
                folder.write(export.name, export.content)
    if journal:
        from cbmtune.tuning.outputs.optuna_journal import study_journal

        journal[0].write(journal[1], study_journal(source.leaderboard))
    try:
        store.write(name, render(source, sections))
    except StorageError as error:
        raise StorageError(f"{error} Or write the page elsewhere, with --out FILE.") from None
    return f"{store.uri}/{name}"
