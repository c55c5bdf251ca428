"""Fail if a page of the manual links to a file or a heading, or names a source path, that is gone.

Links to other sites are not followed.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token

PARSER = MarkdownIt("commonmark").enable("table")
SOURCE_PATH = re.compile(
    r"(?<![\w./-])(?:\.ci|benchmarks|cbm|cbmtune|cluster|datasets|docs|tests|tuning)/[\w./*-]*"
)


def anchors(page: Path) -> Iterator[str]:
    """The names that GitHub gives to a page's headings."""
    tokens, seen = PARSER.parse(page.read_text()), Counter[str]()
    for place, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(part.content for part in tokens[place + 1].children or ())
            name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def faults_in(page: Path, token: Token) -> Iterator[str]:
    if token.type in ("link_open", "image"):
        link = urlsplit(unquote(str(token.attrGet("href") or token.attrGet("src"))))
        target = page.parent / link.path if link.path else page
        if link.scheme:
            return
        if not target.exists():
            yield f"links to {link.path}, which does not exist"
        elif link.fragment and target.suffix == ".md" and link.fragment not in anchors(target):
            yield f"links to #{link.fragment}, which is no heading of {target.name}"
    elif token.type in ("text", "code_inline", "code_block", "fence"):
        for path in (found.rstrip("./") for found in SOURCE_PATH.findall(token.content)):
            if not any(Path().glob(path)):
                yield f"names {path}, which does not exist"


def faults() -> Iterator[str]:
    for page in (Path("README.md"), Path("CHANGELOG.md"), *sorted(Path("docs").rglob("*.md"))):
        for block in PARSER.parse(page.read_text()):
            line = block.map[0] + 1 if block.map else 1
            for token in block.children or [block]:
                yield from (f"{page}:{line}: {fault}" for fault in faults_in(page, token))


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
