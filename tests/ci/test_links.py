import pytest

PAGES = {
    "CHANGELOG.md": "",
    "cbm/config.py": "",
    "docs/page.md": "# The `spec`, and α!\n## Twice\n## Twice\n```\n# A comment\n```",
}


@pytest.mark.parametrize(
    ("text", "sound"),
    [
        ("[a](docs/page.md#the-spec-and-α) [b](docs/page.md#twice-1) [c](#title)", True),
        ("[a](https://example.org/docs/gone.md) `[b](gone.md)` `s3://lab/datasets/x`", True),
        ("See cbm/config.py. Or `cbm/` and `cbm/*.py`.", True),
        ("[a](docs/gone.md)", False),
        ("[a\nb](docs/page.md#gone)", False),
        ("[a](docs/page.md#a-comment)", False),
        ("![a](gone.png)", False),
        ("| a |\n|---|\n| [b](#gone) |", False),
        ("`cbm/gone.py`", False),
        ("    python benchmarks/gone.py --all", False),
    ],
)
def test_links_and_paths_lead_somewhere(check, text, sound):
    said = check("links.py", PAGES | {"README.md": f"# Title\n\n{text}"})
    assert not said if sound else said.startswith("README.md:")
