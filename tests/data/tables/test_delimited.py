import csv
import gzip
import io
import re
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.data import limits
from dpzv.data.tables import (
    Dialect,
    categories,
    delimited,
    detect,
    numbers,
    plain_cells,
    read_labels,
    read_table,
)
from dpzv.errors import InputError

CLEAN = "id,income,city\n007,1234.5,Zürich\nNA,-20,Köln\n1234567890123456789,,Zürich\n"
SEMICOLONS = CLEAN.replace(",", ";")
HEADER, BODY = CLEAN.split("\n", 1)

SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode("utf-16"), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "ctrl-z": CLEAN + "\x1a",
    "pipes": CLEAN.replace(",", "|"),
    "decimal comma": SEMICOLONS.replace("1234.5", "1.234,5"),
    "currency": CLEAN.replace("1234.5", '"$1,234.50"').replace("-20", "($20)"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "titles": 'Customers, by city\n\n"Export of\nMonday",,\nID,4711\n'
    + CLEAN.replace("\n", ",1,2\n").replace("city,1,2", "city,a,b"),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator in header": HEADER + ",\n" + BODY,
    "header case": " ID , In come,CITY\n" + BODY,
    "spaces": CLEAN.replace(",", " , ").replace("Köln", '"Köln" '),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "pandas index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines())),
    "total": CLEAN + "Total,1214.5,\n",
    "header joined to marked rows": f"{HEADER}\n\ufeff{BODY}",
    "joined files": CLEAN.replace("NA,", HEADER + "\nNA,"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_saved_forms_give_the_clean_table(load, content):
    table = load(content)
    assert table.ids == ["007", "NA", "1234567890123456789"]
    assert table.names[:2] == [table.find("income"), table.find("city")]
    np.testing.assert_array_equal(numbers(table, "income"), [1234.5, -20, np.nan])
    codes, values = categories(table, "city")
    assert [values[code] for code in codes] == ["zürich", "köln", "zürich"]


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("titles", "3 title rows"),
        ("pandas index", "pandas index"),
        ("windows-1252", "Windows-1252"),
        ("total", "line 5: skipped the last row"),
        ("joined files", "line 3: skipped 1 repeat"),
    ],
)
def test_what_is_skipped_or_assumed_is_told(load, form, words):
    (notice,) = load(SAVED[form]).notices
    assert words in notice


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (" \n\n", "empty"),
        ("id,a\n,\n", "no data rows"),
        ("idd;a\n1;2\n", "no ID column 'id'. Did you mean 'idd'"),
        ("t\nid,a, A\n1,2,3\n", "line 2: duplicate column name"),
        ('id,a\n1,"x\ny"\n\n2,z\n1,w\n', "line 6: duplicate ID '1', which is also on line 2"),
        ("id,a\n1.2E+18,x\n1.2E+18,y\n", "rounded the IDs"),
        ("id,a\n1,x\n ,y\n", "line 3: the ID in column 'id' is empty"),
        ("id,a,b\n1,2,3\n2,3\n", "line 3: .* has 2 cells, but the header names 3"),
        ("id,a\n1,2\n2,3,4\n", "line 3: .* has 3 cells"),
        ("id,a,b\n1,2,3\n2,1,5,\n3,4,5\n", "line 3: .* has 4 cells"),
        ('id,a\n1,x\n2,"y\n3,z\n', "line 3: a quote"),
        ('"id,a\n1,x\n', "line 1: a quote"),
        ("id,a\n1,x\n2,②大阪支店\n".encode("cp932"), 'line 3: .* `encoding`.* "cp932"'),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged"),
        (bytes(range(256)) * 4, "not a table"),
        (b"\xd0\xcf\x11\xe0" + bytes(100), "xls"),
        (b"PK\x03\x04" + bytes(100), "not a readable xlsx"),
        (b"PAR1" + bytes(100), "Parquet file is damaged"),
    ],
)
def test_bad_files_name_party_file_and_cause(load, content, message):
    with pytest.raises(InputError, match=f"party 'bank', file .*bank.csv.*{message}"):
        load(content)


def test_absent_file_and_folder(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_table("bank", tmp_path / "absent.csv", "id")
    with pytest.raises(InputError, match="folder"):
        read_table("bank", tmp_path, "id")


def test_stated_dialect(load):
    table = load(
        "1:Москва\n2:Омск\n".encode("cp1251"), header=("id", "a"), encoding="cp1251", delimiter=":"
    )
    assert (table.ids, plain_cells(table, "a")) == (["1", "2"], ["Москва", "Омск"])
    assert load(CLEAN, header=("id", "income", "city")).ids[0] == "007"
    for key, value in [("encoding", "klingon"), ("delimiter", "::"), ("header", ())]:
        with pytest.raises(InputError, match=f"`{key}`"):
            load(CLEAN, **{key: value})


def test_quotes_that_swallow_rows_are_told(load):
    table = load('id\ta\n1\t"tall\n2\tshort\n3\t6 ft 2"\n')
    assert table.ids == ["1"]
    assert "line 2: a quoted cell runs on to line 4" in table.notices[0]


def test_an_id_of_several_columns(load):
    table = load("Title\nmonth,x,Shop\nMay,1,007\nJune,2,007\nTotal,3,\n", ["shop", "month"])
    assert (table.id_names, table.names) == (("Shop", "month"), ["x"])
    assert table.ids == ["007|May", "007|June"]
    with pytest.raises(InputError, match="no ID column 'day'"):
        load("shop,x\n1,2\n", ["shop", "day"])


def test_rows_without_an_id_are_numbered(load):
    table = load("Report\na;b\n1,5;2,5\n3,5;4,5\n", None)
    assert (table.id_names, table.ids, table.names) == (("id",), ["1", "2"], ["a", "b"])
    assert load("ID,b\n7,8\n", None).id_names == ("row_id",)


def test_the_header_is_found_without_an_id(load):
    assert load("Title\nExported,today\na,b,c\n1,2,3\n", None).names == ["a", "b", "c"]
    assert "set `header`" in load("1,2,3\n4,5,6\n", None).notices[0]
    with pytest.raises(InputError, match=r"line 2: .* has 3 cells"):
        load("a,b\nr1,1,2\nr2,3,4\n", None)


def test_a_file_of_ids_alone(load):
    table = load("id\na|1\nb|2\n")
    assert (table.ids, table.names) == (["a|1", "b|2"], [])


@pytest.mark.parametrize(
    ("content", "cells"),
    [("id a b\n1  x\n2 y z  \n", ["", "y"]), ("id  a   b\n1   x   z\n20  y   z\n", ["x", "y"])],
)
def test_spaces_hold_an_empty_cell_or_align_the_columns(load, content, cells):
    assert load(content, delimiter=" ").texts("a") == cells


def test_tsv_without_quoting(load):
    table = load('id\ta\n1\t"Open, she said\n2\t"b" c\n')
    assert plain_cells(table, "a") == ['"Open, she said', '"b" c']


def test_require_offers_the_nearest_name(load):
    with pytest.raises(InputError, match="Did you mean 'income'"):
        load(CLEAN).require("incme")


@pytest.mark.parametrize("size", [limits.MAX_CELL_CHARS + 1, 3 * limits.MAX_CELL_CHARS])
@pytest.mark.parametrize("end", ["\n", "\n\n"])
def test_cell_limit(load, size, end):
    with pytest.raises(InputError, match=r"line 3: a cell .*limit"):
        load(f"id,a\n1,x\n2,{'x' * size}{end}")


def test_column_and_line_limits(load):
    names = ",".join(f"c{index}" for index in range(limits.MAX_COLUMNS))
    with pytest.raises(InputError, match="columns, and the limit"):
        load(f"id,{names}\n1,{names}\n")
    with pytest.raises(InputError, match="line 2: the line is longer"):
        load(gzip.compress(b"id\n" + b"x" * 2 * limits.MAX_LINE_CHARS, 1))


@contextmanager
def tiny_blocks():
    """Cut the file every few lines."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_BLOCK_CHARS", 24)
        patch.setattr(delimited, "_BLOCK_CHARS_PER_COLUMN", 0)
        yield


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    cells=st.lists(st.tuples(*[st.text('aé ,;\t"\n', max_size=5)] * 2), min_size=1, max_size=12),
    delimiter=st.sampled_from(",;\t"),
)
def test_cells_and_lines_agree_with_the_csv_module(load, cells, delimiter):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(["a", "id", "b"])
    lines = []
    for row, (a, b) in enumerate(cells):
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow([a, row, b])
    with tiny_blocks():
        table = load(text.getvalue())
    assert plain_cells(table, "a") == [a.strip() for a, _ in cells]
    assert plain_cells(table, "b") == [b.strip() for _, b in cells]
    assert [int(table.where(row).split()[-1]) for row in range(len(cells))] == lines


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*',;\t"\n\r .-1a\0é\ufeff', "id", "1,234", "1/2/2024"])))
def test_any_text_gives_a_table_or_an_input_error(load, pieces):
    for id_column in ("id", None):
        try:
            table = load("".join(pieces), id_column)
            columns = [plain_cells(table, name) for name in table.names]
        except InputError:
            continue
        assert all(len(cells) == len(set(table.ids)) for cells in columns)


def test_long_decimals_beside_a_stray_word_in_another_block(column):
    values = np.random.default_rng(0).normal(size=20)
    with tiny_blocks():
        table = column([*values.tolist(), "n/a"])
    np.testing.assert_array_equal(numbers(table, "x"), [*values, np.nan])


@pytest.mark.parametrize(
    ("name", "rows", "positive"), [("adult.data", 32_561, 7_841), ("adult.test", 16_281, 3_846)]
)
def test_adult_as_published(public_file, name, rows, positive):
    header = ("age", "work", *"abcdefghijkl", "income")
    table = read_table("census", public_file(f"adult/{name}"), None, Dialect(header=header))
    labels = read_labels(table, "income", None, None)
    assert (len(table.ids), labels.values.sum()) == (rows, positive)
    assert labels.classes == ("<=50K", ">50K")
    codes, values = categories(table, "work")
    assert (len(values), codes.min()) == (8, -1)


def test_titanic_loses_only_its_near_unique_text(public_file):
    table = read_table("ship", public_file("titanic/train.csv"), "PassengerId")
    rows = np.random.default_rng(0).permutation(891)[:600]
    dropped = [name for name in table.names if detect(table, name, rows).kind == "dropped"]
    assert dropped == ["Name", "Ticket", "Cabin"]
