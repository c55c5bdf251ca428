"""An audit as plain text."""

from collections.abc import Iterator, Mapping

from cbmtune.datasets.format.audit import Audit, ConceptCounts
from cbmtune.datasets.words import printable, some

_MOST_CASES = 4
_MOST_COUNTS = 12
_MOST_CONCEPTS = 30


def describe(audit: Audit, uri: str, everything: bool = False) -> str:
    """The counts and then the findings. Long lists are cut short unless `everything` is set."""
    lines = [*_counts(audit, uri, everything), *_findings(audit, uri, everything)]
    return "\n".join(map(printable, lines))


def _counts(audit: Audit, uri: str, everything: bool) -> Iterator[str]:
    def listed(counts: Mapping[str, int]) -> str:
        items = [f"{name} {count:,}" for name, count in counts.items()]
        return some(items, len(items) if everything else _MOST_COUNTS)

    def values(concept: ConceptCounts) -> str:
        missing = f"; missing {concept.missing:,}" if concept.missing else ""
        if concept.extent:
            return f"from {concept.extent[0]:g} to {concept.extent[1]:g}{missing}"
        return listed(concept.values) + missing

    classes = listed(audit.classes)
    if len(audit.classes) == 2:
        classes += f" (positive: {list(audit.classes)[1]})"
    splits = {
        f"{name} (sealed)" if name in audit.sealed else name: n for name, n in audit.splits.items()
    }
    yield f"{uri}: {audit.subjects:,} subjects, {audit.views:,} views, {audit.groups:,} groups"
    yield f"  splits    {listed(splits)}"
    yield f"  classes   {classes}"
    yield "  views     " + listed({f"with {n}:": c for n, c in audit.views_per_subject.items()})
    if audit.named_views:
        yield f"  named     {listed(audit.named_views)}"
    if audit.embeddings:
        yield f"  input     {audit.embeddings}"
    yield from (f"  scale     {kind}: {scale}" for kind, scale in audit.scales.items())
    if audit.kept:
        yield "  kept      " + ", ".join(f"{n} ({c:,} values)" for n, c in audit.kept.items())
    for title, columns in (("concepts", audit.concepts), ("inputs", audit.variables)):
        if shown := columns if everything else columns[:_MOST_CONCEPTS]:
            yield f"  {title:10}{len(columns):,}"
            width = max(len(concept.name) for concept in shown)
            yield from (f"    {concept.name:{width}}  {values(concept)}" for concept in shown)
        if len(shown) < len(columns):
            yield f"    and {len(columns) - len(shown):,} more"


def _findings(audit: Audit, uri: str, everything: bool) -> Iterator[str]:
    yield ""
    yield "To check:" if audit.findings else "Nothing looks wrong."
    cut_short = False
    for finding in audit.findings:
        shown = finding.cases if everything else finding.cases[:_MOST_CASES]
        yield f"  {finding.summary} ({len(finding.cases):,})"
        yield from (f"      {case}" for case in shown)
        if len(shown) < len(finding.cases):
            cut_short = True
            yield f"      and {len(finding.cases) - len(shown):,} more"
    if cut_short:
        yield f"`cbm-tune inspect {uri} --all` lists every case."
