import numpy as np
import openpyxl
import pytest

from dpzv.data.tables import (
    Dialect,
    numbers,
    read_table,
    workbook,
)
from dpzv.errors import InputError


def sheet(tmp_path, *sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets):
        page = book.create_sheet(f"s{number}")
        for row in rows:
            page.append(row)
    book.save(tmp_path / "book.xlsx")
    return tmp_path / "book.xlsx"


def test_sheet_with_titles_and_a_margin(tmp_path):
    rows = [["Report"], [], [None, "ID", "a"], [None, 7, 1.234], [], [None, 8.0, "#N/A"]]
    table = read_table("bank", sheet(tmp_path, [["Notes"]], rows), "id")
    assert (table.ids, table.names) == (["7", "8"], ["a"])
    assert table.where(1).endswith("sheet 's1', row 6")
    np.testing.assert_array_equal(numbers(table, "a"), [1.234, np.nan])


def test_two_possible_sheets_need_a_choice(tmp_path):
    path = sheet(tmp_path, [["id"], [1]], [["id"], [2]])
    for name in (None, "absent"):
        with pytest.raises(InputError, match="Set `sheet`"):
            read_table("bank", path, "id", Dialect(sheet=name))
    assert read_table("bank", path, "id", Dialect(sheet="S1")).ids == ["2"]


def test_sheet_ids_keep_the_zeros_that_the_user_sees(tmp_path):
    book = openpyxl.load_workbook(path := sheet(tmp_path, [["id"], [7]]))
    book.active["A2"].number_format = "000"
    book.save(path)
    assert read_table("bank", path, "id").ids == ["007"]


def test_sheet_problems(tmp_path, monkeypatch):
    table = read_table("bank", sheet(tmp_path, [["id", "a"], [1, "=A2*2"]]), "id")
    assert "no stored results" in table.notices[0]
    with pytest.raises(InputError, match=r"row 2: .*lost digits"):
        read_table("bank", sheet(tmp_path, [["id"], [10**18]]), "id")
    with pytest.raises(InputError, match=r"row 3: 'note' stands to the right"):
        read_table("bank", sheet(tmp_path, [["id"], [1], [2, "note"]]), "id")
    monkeypatch.setattr(workbook, "MAX_XLSX_BYTES", 100)
    with pytest.raises(InputError, match="decompresses"):
        read_table("bank", sheet(tmp_path, [["id"], [1]]), "id")
