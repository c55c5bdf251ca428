"""The configurations that failed, and why."""

from cbmtune.tuning.outputs.text import counted
from cbmtune.tuning.report.blocks import Cell, Section, Table, Text
from cbmtune.tuning.report.source import Source


def section(source: Source) -> Section:
    failed = [s for s in source.ranked if s.cause]
    if not failed:
        return Section("failures", "Failures", [Text("No configuration has failed.")])
    rows: list[dict[str, Cell]] = [
        {"id": s.proposal.id, "model": s.name, "cause": s.cause} for s in failed
    ]
    told = Text(
        f"{len(failed):,} of {counted(len(source.ranked), 'configuration')} failed. One failed "
        "fold fails its configuration, so that none is scored on its easy folds alone."
    )
    caption = "Resuming the sweep tries an error again, but not a divergence."
    return Section("failures", "Failures", [told, Table("failures", caption, rows)])
