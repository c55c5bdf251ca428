import io
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbmtune.cluster.errors import UserError
from cbmtune.datasets.spreadsheet import tables
from cbmtune.datasets.spreadsheet.readers import MAX_BYTES
from cbmtune.datasets.spreadsheet.tables import read_table

HEADER = ["id", "y", "Größe", "halo", "shape"]
ROWS = [
    [882, "bénin", 1.5, "yes", "oval, flat"],
    [7, "malin", 2.25, "no", "round"],
    [31, "bénin", 0.5, None, "round"],
    [4, "malin", None, "no", "nil"],
]
CLEAN = """id,y,Größe,halo,shape
882,bénin,1.5,yes,"oval, flat"
7,malin,2.25,no,round
31,bénin,0.5,,round
4,malin,,no,nil
"""
GERMAN = CLEAN.replace(",", ";").replace('"oval; flat"', "oval, flat").replace(".", ",")
OPTIONS = {"classes": ["bénin", "malin"], "concepts": ["Größe", "halo", "shape"]}


@pytest.fixture
def load(study):
    for name in ("882", "007", "31", "4"):
        study.image(f"{name}.png")

    def load(content, name="table.csv", **options):
        path = study.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return study.load(path, **OPTIONS | options)

    return load


def workbook(merged=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merged:
        sheet.merge_cells(merged)
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet():
    rows = [dict(zip(HEADER, [float(row[0]), *row[1:]], strict=True)) for row in ROWS]
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def test_the_clean_file(load):
    data = load(CLEAN)
    assert data.ids.tolist() == ["882", "7", "31", "4"]
    assert data.labels.tolist() == [0, 1, 0, 1]
    assert data.schema.columns == ("Größe", "halo", "shape=nil", "shape=oval, flat", "shape=round")
    expected = [[1.5, 1, 0, 1, 0], [2.25, 0, 0, 0, 1], [0.5, np.nan, 0, 0, 1], [np.nan, 0, 1, 0, 0]]
    np.testing.assert_array_equal(data.concepts, expected)


FORMS = {
    "semicolons and decimal commas.csv": GERMAN,
    "tabs.tsv": GERMAN.replace(";", "\t"),
    "byte-order mark.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "unicode text.txt": GERMAN.replace(";", "\t").encode("utf-16"),
    "sep line.csv": "sep=;\n" + GERMAN,
    "title.csv": "Study 12, all cases; 2024\n\n" + CLEAN,
    "empty rows.csv": CLEAN.replace("\n", "\n,,,,\n\n"),
    "note below.csv": CLEAN + "\nexported on Monday,,,,see above\n",
    "repeated header.csv": CLEAN + CLEAN,
    "spaces.csv": GERMAN.replace(";", " ;\xa0 ").replace("oval, ", "oval,  "),
    "case.csv": CLEAN.replace("id,y,G", "ID,Y,g").replace("2.25,no,round", "2.25,NO,Round"),
    "float ids.csv": CLEAN.replace("882,", "882.0,").replace("\n7,", "\n7.0,"),
    "yes and no.csv": CLEAN.replace("yes", "TRUE").replace("5,no", "5,0").replace(",no", ",N"),
    "markers.csv": CLEAN.replace("5,,", "5,-,").replace("n,,", "n,N/A,"),
    "plain.xlsx": workbook(cases=[HEADER, *ROWS]),
    "second sheet.xlsx": workbook(
        about=[["id", "the case"]], cases=[["Study"], [], *([None, *r] for r in [HEADER, *ROWS])]
    ),
    "typed.parquet": parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_data_set(load, name):
    clean, other = load(CLEAN), load(FORMS[name], name)
    assert other.schema == clean.schema
    np.testing.assert_array_equal(other.concepts, clean.concepts)
    assert other.fingerprint == clean.fingerprint


@settings(settings.get_profile("datasets"), max_examples=100)
@given(st.text(st.characters(codec="utf-8", categories=["L", "N", "P", "S"]), min_size=1))
def test_any_cell_survives_a_utf8_file(study, cell):
    path = study.table([["a", "b"], [cell, "1"], ["x", "2"]])
    assert tables.read_table(path, ["a", "b"]).columns["a"] == [cell, "x"]


def test_a_cell_merged_over_rows_belongs_to_each(load):
    rows = [[*HEADER, "ward"], *([*row, ward] for row, ward in zip(ROWS, "a bc", strict=True))]
    data = load(workbook("F2:F3", cases=rows), "t.xlsx", group="ward")
    assert data.groups.tolist() == list("aabc")


def test_two_fitting_sheets_need_a_choice(load):
    content = workbook(first=[HEADER, *ROWS], second=[HEADER, *ROWS[:3]])
    with pytest.raises(UserError, match=r"'first'.*'second'.*--sheet"):
        load(content, "t.xlsx")
    with pytest.raises(UserError, match=r"no sheet 'secnd'. Did you mean 'second'"):
        load(content, "t.xlsx", sheet="secnd")
    assert len(load(content, "t.xlsx", sheet="Second", concepts=["halo"])) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "t.csv",
            GERMAN.replace("halo", "hallo"),
            "t.csv has no column 'halo'. Did you mean 'hallo'",
        ),
        ("t.csv", CLEAN.replace("shape", "shape,halo"), "2 columns 'halo'"),
        ("t.csv", CLEAN.replace('"', ""), "row 2 has more cells than the header: 'flat'"),
        ("t.csv", CLEAN.replace('flat"', "flat"), "row 2 has a quote that never closes"),
        ("t.csv", CLEAN.replace('flat"', "flat").replace("nil", '"nil"'), "row 2 has a quote"),
        ("t.csv", CLEAN.splitlines()[0], "no rows"),
        ("t.csv", "", "is empty"),
        ("t.csv", FORMS["plain.xlsx"], "not a text table"),
        ("t.xlsx", CLEAN, "not a readable workbook"),
        ("t.xlsx", FORMS["plain.xlsx"][:900], "not a readable workbook"),
        ("t.parquet", CLEAN, "not a readable Parquet file"),
    ],
    ids=range(11),
)
def test_a_broken_table_is_refused_with_its_cause(load, name, content, message):
    with pytest.raises(UserError, match=message):
        load(content, name)


def test_a_table_past_the_limit_is_refused_unread(study):
    with (study.folder / "table.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(UserError, match="past the limit of 200 MB"):
        study.run()


def test_merged_cells_and_errors_in_an_opendocument_sheet(tmp_path):
    def cell(text, extra=""):
        start = f'<table:table-cell office:value-type="string" {extra}>'
        return f"{start}<text:p>{text}</text:p></table:table-cell>"

    gap = '<table:table-cell table:number-columns-repeated="2"/>'
    rows = [
        gap + cell("id") + cell("y"),
        gap + cell("a") + cell("yes", 'table:number-rows-spanned="2"'),
        gap + cell("b") + "<table:covered-table-cell/>",
        gap + cell("c") + cell("Err:502"),
    ]
    body = '<table:table-row table:number-rows-repeated="2"><table:table-cell/></table:table-row>'
    body += "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    urn = "urn:oasis:names:tc:opendocument:xmlns"
    spaces = " ".join(f'xmlns:{name}="{urn}:{name}:1.0"' for name in ("office", "table", "text"))
    with zipfile.ZipFile(path := tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="s">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert read_table(path, ["id", "y"]).column("y") == ["yes", "yes", "Err:502"]
