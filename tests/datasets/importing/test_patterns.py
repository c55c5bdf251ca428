import pytest

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.importing import patterns
from cbmtune.datasets.importing.patterns import Finder, Pattern


@pytest.mark.parametrize(
    ("pattern", "cell", "matches", "others"),
    [
        ("{c}_*.jpg", "1", ["1_1.jpg", "1_2.JPG", "1_10.jpg"], ["10_1.jpg", "1_1.xml", "01_3.jpg"]),
        ("{c}*", "1", ["1.png", "1 b.png", "1.2 App.bmp"], ["10.png", "100.1.png"]),
        ("*{c}.png", "1", ["a1.png"], ["a11.png", "._a1.png"]),
        ("{c}_0*.png", "1", ["1_01.png"], ["1_11.png"]),
        ("{c}.png", "882.0", ["882.png"], ["8820.png"]),
        ("{c}.png", "1.0", ["1.0.png"], []),
        ("{c}.png", "007", ["007.png"], ["7.png"]),
        ("case{c}_*.png", "7", ["case007_1.png"], ["case070_1.png"]),
        ("{c}.png", "a[1]*?", ["a[1]*?.png"], ["a1.png", "a[1]xy.png"]),
        ("{c}", "Scans\\A.PNG", ["scans/a.png"], []),
        ("{c}/*/*", "p", ["p/x/1", "p/y/1"], ["p/x/Thumbs.db", "p/1", "p/x/deep/1", "pp/x/1"]),
        ("{c}*.png", "Zoë", ["Zoe\u0308s.png"], []),
        ("{c}*", "", [], ["1.png"]),
    ],
)
def test_matching(tmp_path, pattern, cell, matches, others):
    for name in (*matches, *others):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = Finder().find(tmp_path, Pattern.parse(pattern), [cell])
    assert found == [tmp_path / name for name in matches]


def test_an_absolute_path_in_a_cell(tmp_path):
    (tmp_path / "a_1.png").touch()
    found = Finder().find(tmp_path / "x", Pattern.parse("{c}_*.png"), [str(tmp_path / "a")])
    assert found == [tmp_path / "a_1.png"]


def test_a_row_is_compared_with_few_files(tmp_path, monkeypatch):
    for number in range(300):
        (tmp_path / f"scan_{number}_a.png").touch()
    compared, holds = [], patterns._holds
    monkeypatch.setattr(patterns, "_holds", lambda *both: compared.append(both) or holds(*both))
    finder, pattern = Finder(), Pattern.parse("*_{c}_*.png")
    assert all(finder.find(tmp_path, pattern, [str(number)]) for number in range(300))
    assert len(compared) == 300


@pytest.mark.parametrize("pattern", ["*.png", "{id.png", "{id}}.png", "{}.png"])
def test_a_pattern_needs_a_column(pattern):
    with pytest.raises(UserError, match="must name a column in braces"):
        Pattern.parse(pattern)


def test_ambiguous_matches_are_refused(study):
    study.table([["id", "y", "c"], ["7", "no", "no"], ["007", "yes", "yes"]])
    study.image("007.png")
    with pytest.raises(UserError, match=r"007.png matches both table.csv row 2 \(7.png\) and"):
        study.run()
    study.image("07.png")
    with pytest.raises(UserError, match=r"could mean 007.png or 07.png"):
        study.run()
    study.columns(id=["ann", "anna"])
    with pytest.raises(UserError, match=r"anna.png matches both"):
        study.run(images="{id}*.png")
