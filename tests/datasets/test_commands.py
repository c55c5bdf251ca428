import json
import shlex

import pytest
from click.testing import CliRunner
from PIL import Image

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.api import ImportOptions, inspect
from cbmtune.datasets.dataset import open_dataset
from cbmtune.datasets.importing.recipe import Recipe
from cbmtune.tuning.cli.data import import_command, inspect_command

BASIC = "--images {id}.png --label y --concepts c"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, line):
    result = CliRunner().invoke(command, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_flags_reach_the_data_and_the_recorded_recipe_makes_it_again(study, tmp_path):
    study.columns(
        y=["2", "4a", "3", "5"],
        c=["a", "b", "a-", "??"],
        m=["p&q", "q", "", "p"],
        age=["30", "50", "70", "40"],
        n=["1", "2", "3", "4"],
    )
    said = run(
        import_command,
        f"study/table.csv --out data {BASIC} --concepts m,age,n --id id --class low=2,3 "
        "--class high=4a,5 --map c:a-=a --missing ?? --multi m=& --bins age=45 --continuous n "
        "--blank absent --crop 0,0,8,10 --size 9 --square crop --test 0.5 --seed 0",
    )
    assert "low 2, high 2 (positive: high)" in said and "cbm-tune sweep data=data" in said
    data = open_dataset("data", "all")
    assert data.schema.columns == ("c", "m:p", "m:q", "age", "n")
    assert (data.preparation.crop, data.preparation.size) == ((0, 0, 8, 10), 9)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/again.yaml").write_text(run(inspect_command, "data --recipe"))
    run(import_command, "elsewhere/again.yaml --out again")
    assert inspect("again").fingerprint == data.fingerprint


def test_a_recipe_is_relative_to_its_folder_and_flags_override_it(study):
    study.columns(y=["2", "3", "4"], c=["TRUE", "1", "2"])
    (study.folder / "recipe.yml").write_text(
        "table: table.csv\nimages: '{id}.png'\nlabel: y\nconcepts: c\nsize: 10\n"
        "classes: {low: [2, 3], high: 4}\ncolumns:\n  c: {map: {true: small, 2: big}}\n"
    )
    run(import_command, "study/recipe.yml --out data --size 8 --map c:1=big")
    data = open_dataset("data")
    assert (data.preparation.size, data.labels.tolist()) == (8, [0, 0, 1])
    assert data.concepts[:, 0].tolist() == [1, 0, 0]


def test_named_tables(study):
    study.columns(id=[1, 2]).rename(study.folder / "a.csv")
    study.columns(id=[3, 4])
    said = run(import_command, f"train=study/a.csv test=study/table.csv --out data {BASIC}")
    assert "train 2, test (sealed) 2" in said


def test_several_tables_make_the_same_split_as_one(study):
    study.columns(id=[1, 2]).rename(study.folder / "a.csv")
    study.columns(id=[3, 4], extra=["p", "q"]).rename(study.folder / "b.csv")
    study.columns(id=[1, 2, 3, 4])
    tables = ["study/table.csv", "study/a.csv study/b.csv", "train=study/a.csv train=study/b.csv"]
    for number, named in enumerate(tables):
        run(import_command, f"{named} --out data{number} {BASIC}")
        (study.folder / "again.yaml").write_text(run(inspect_command, f"data{number} --recipe"))
        run(import_command, "study/again.yaml --out again --overwrite")
        assert inspect("again").fingerprint == inspect("data0").fingerprint


def test_an_id_in_two_tables_is_one_subject_and_listed(study):
    first = study.columns(id=[1, 2]).rename(study.folder / "a.csv")
    found = study.findings([first, study.columns(id=[1, 4])])
    assert found["ids-across-tables"] == ("1 (a.csv row 2, table.csv row 2)",)


def test_split_lists_reach_the_data_and_the_recipe(study):
    study.columns(id=[1, 2, 3, 4])
    (study.folder / "held.txt").write_text("2\n3\n")
    lists = "--split-list test=study/held.txt --first-row 0"
    run(import_command, f"study/table.csv --out data {BASIC} {lists}")
    (study.folder / "again.yaml").write_text(run(inspect_command, "data --recipe"))
    run(import_command, "study/again.yaml --out again")
    assert open_dataset("again", "test").ids.tolist() == ["3", "4"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"a.csv test_b.csv {BASIC}", "test_b.csv is named like a test split"),
        (f"a/t.csv test/t.csv {BASIC}", "test/t.csv is named like a test split"),
        (f"a.csv test=b.csv {BASIC}", "'a.csv' has no split"),
        (f"a.csv 2.png {BASIC}", "Put quotes around a pattern"),
        (f"train=a.csv test=./a.csv {BASIC}", "a.csv is given twice"),
        (f"a.csv --split-list ids.txt {BASIC}", "'ids.txt' has no split"),
        (f"none.csv {BASIC}", "Cannot read .*none.csv"),
        (f"s3://bucket/t.csv {BASIC}", "not on this machine"),
        ("none.yaml", "Cannot read the recipe"),
        ("t.csv --images {id}", "needs --label and --concepts"),
        (f"t.csv {BASIC} --map a=b", "--map is 'a=b'"),
        (f"t.csv {BASIC} --bins c=x", "bins"),
        ("cub", "cbm-tune import cub FOLDER"),
        ("cubs .", "Did you mean 'cub'"),
        ("awa2 .", "has no predicate-matrix-binary.txt"),
    ],
)
def test_mistakes_are_named_and_write_nothing(line, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(import_command, f"{line} --out data")
    assert not (tmp_path / "data").exists()


def test_inspect(study, tmp_path):
    study.columns(y=["no", "yes", *[""] * 6])
    study.run(out="data")
    assert "row 9" not in run(inspect_command, "data --no-sheet")
    assert json.loads(run(inspect_command, "data --json"))["classes"] == {"no": 1, "yes": 1}
    assert not list(tmp_path.glob("*.png"))
    assert "row 9" in run(inspect_command, "data --all --verify")
    assert Image.open(tmp_path / "data-sheet.png").width > 160


def test_the_python_options_are_the_keys_of_a_recipe():
    assert {*ImportOptions.__annotations__, "table", "public", "folder"} == {*Recipe.model_fields}
