"""A request's cells give the features that the table reader gives for the same cells in a file."""

import math

import numpy as np
import pandas as pd
import pytest

from dpzv.config import Party
from dpzv.data.tabular import TableDataset, read_party_table
from dpzv.serving.rows import BadRow, RowReader

TRAINING = {
    "point": {"amount": ["1,234.5", "7.25", "", "900"], "day": ["01/31/2024", "03/02/2021"] * 2},
    "comma": {"amount": ["1.234,5", "7,25", "", "900"], "day": ["31.01.2024", "03.02.2021"] * 2},
    "silent": {"amount": ["1234", "7", "", "900"], "day": ["2024-01-31", "2021-02-03"] * 2},
}
OTHERS = {"kind": ["1", "B b", "true", ""], "flag": ["yes", "no", "no", ""]}
USUAL = {"id": "c1", "amount": 5, "day": "2022-05-06", "kind": "1", "flag": "no"}


def table(path, frame, section):
    frame.to_csv(path, index=False)
    return TableDataset([read_party_table("server", section, path, section.id)], list(USUAL)[1:])


def trained(folder, style, **keys):
    frame = pd.concat([pd.DataFrame(TRAINING[style] | OTHERS)] * 10, ignore_index=True)
    section = Party(**keys)
    frame = frame.assign(id=frame.index, month="may")
    preprocessing = table(folder / "train.csv", frame, section).fit(np.arange(40))
    assert [code.kind for code in preprocessing.columns] == [
        "number",
        "date",
        "category",
        "boolean",
    ]
    return RowReader(section, preprocessing), section, preprocessing


EMPTY = [None, "", " ", "N/A", math.nan]
CELLS = {
    "amount": [
        "12",
        " 12.5 ",
        "1.234",
        "1,234",
        "0.125",
        "1 234",
        "(40)",
        "$15",
        "5%",
        "1e2",
        "yes",
        "unknown",
    ],
    "day": [
        "2023-04-05",
        "2023-04-05T10:30:00Z",
        "2023-04-05 10:30:00.5+02:00",
        "04/05/2023",
        "25/12/2022",
        "5 April 2023",
        "-",
    ],
    "kind": [1, 1.0, "1.0", " b  B", True, "TRUE", "never seen", 7.5],
    "flag": [True, False, 1, 0, "Y", "maybe"],
}


@pytest.mark.parametrize("style", ["point", "comma"])
def test_each_cell_is_read_as_in_a_file_alone_or_among_others(tmp_path, style):
    reader, section, preprocessing = trained(tmp_path, style)
    rows = [USUAL | {name: cell} for name, cells in CELLS.items() for cell in cells + EMPTY]
    for row, together in zip(rows, reader.read(rows).features, strict=True):
        new = table(tmp_path / "new.csv", pd.DataFrame([row]), section)
        expected = new.encode(preprocessing, np.arange(1))[0]
        np.testing.assert_allclose(together, expected, atol=1e-6, err_msg=str(row))
        np.testing.assert_array_equal(reader.read([row]).features[0], together)


def test_a_json_number_has_one_reading_whatever_the_training_file_had(tmp_path):
    reader = trained(tmp_path, "comma")[0]
    first, second, third, fourth = reader.read(
        [USUAL | {"amount": cell} for cell in (1.234, "1,234", 1234, "1.234")]
    ).features.tolist()
    assert first == second != third == fourth


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("amount", "plenty", "not a number"),
        ("amount", "1,234", "decimals or thousands"),
        ("amount", math.inf, "infinite"),
        ("amount", "-inf", "infinite"),
        ("amount", 10**400, "infinite"),
        ("day", 45000, "not a date"),
        ("day", "2023-02-30", "not a date"),
        ("day", "04/05/2023", "day or the month first"),
        ("kind", ["a"], "must be a number, a string"),
        ("id", None, "is empty"),
        ("id", " ", "is empty"),
        ("id", True, "whole number"),
        ("id", 1.5, "whole number"),
        ("id", 2.0**60, "whole number"),
        ("id", "é" * 300, "512 bytes"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_cell_is_named_by_its_row_and_column(tmp_path, column, cell, cause):
    with pytest.raises(BadRow, match=rf"rows\[1\]: column '{column}' .*{cause}"):
        trained(tmp_path, "silent")[0].read([USUAL, USUAL | {column: cell}])


def test_names_match_as_in_a_file_and_none_may_be_left_out(tmp_path):
    reader = trained(tmp_path, "point")[0]
    loose = {f" {name.upper()}": cell for name, cell in USUAL.items()} | {"label": {}}
    np.testing.assert_array_equal(*reader.read([USUAL, loose]).features)
    with pytest.raises(BadRow, match="'day' is given twice"):
        reader.read([loose | {"Day": None}])
    with pytest.raises(BadRow, match="'flag' is missing"):
        reader.read([dict(list(USUAL.items())[:-1])])


@pytest.mark.parametrize("id_columns", ["id", ["id", "month"]])
def test_ids_give_the_keys_of_a_file(tmp_path, id_columns):
    reader, section, _ = trained(tmp_path, "point", id=id_columns)
    ids = [17, " c7 ", '="007"', "2020-01-01T00:00:00.000", "e\u0301", "a|b"]
    rows = [USUAL | {"id": id_, "month": "may"} for id_ in ids]
    assert reader.read(rows).keys == table(tmp_path / "new.csv", pd.DataFrame(rows), section).keys
    assert reader.read([rows[0] | {"id": 17.0}]).keys == reader.read(rows[:1]).keys
