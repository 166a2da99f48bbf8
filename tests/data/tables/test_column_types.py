import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

from dpzv.data.tables import (
    booleans,
    categories,
    category_key,
    dates,
    detect,
    numbers,
    plain_cells,
)
from dpzv.data.tables.date_columns import date_texts
from dpzv.errors import InputError

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "0.5"], [1.234, 0.5]),
        (["1.234", "0,5"], [1234, 0.5]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1 234,5", "1\u202f234", "1'234.5", "12,34,567"], [1234.5, 1234, 1234.5, 1234567]),
        (["$5", "-$5", "$-5", "$(5)", "5-", "−5", "+5", "５"], [5, -5, -5, -5, -5, -5, 5, 5]),
        (["12,50 €", "EUR 3"], [12.5, 3]),
        (["7.3%", "-5 %", "0"], [0.073, -0.05, 0]),
        (["1e3", "1,5E+03", ".5", "5."], [1000, 1500, 0.5, 5]),
        (["1", "", "?", "#DIV/0!", "1.2.3", "10²", "1 2", "--5", "5e1%"], [1] + [nan] * 8),
        (["TRUE", "false"], [1, 0]),
        (["n/a"], [nan]),
    ],
)
def test_numbers(column, cells, expected):
    assert_array_equal(numbers(column(cells), "x"), expected)


@pytest.mark.parametrize(
    ("cell", "point", "comma"), [("1.234", 1.234, 1234), ("1,234", 1234, 1.234)]
)
def test_a_number_with_two_readings_needs_evidence(column, load, cell, point, comma):
    with pytest.raises(InputError, match=r"line 3: .*could be .*Set `decimal`"):
        numbers(column(["5", cell]), "x")
    assert numbers(column([cell], decimal="."), "x") == [point]
    assert numbers(column([cell], decimal=","), "x") == [comma]
    assert numbers(load(f"id;x;y\n1;{cell};0.5\n"), "x") == [point]
    assert numbers(load(f"id;x;y\n1;{cell};0,5\n"), "x") == [comma]
    table = column([cell], delimiter=",")
    assert numbers(table, "x") == [point]
    assert bool(table.notices) == ("," in cell)


@pytest.mark.parametrize(
    ("cells", "dialect", "message"),
    [
        (["1", "inf"], {}, "infinite"),
        (["$1", "-Infinity"], {}, "infinite"),
        (["1", "1e999"], {}, "infinite"),
        (["5%", "12"], {}, "no % sign"),
        (["0.5", "1.234"], {"decimal": ","}, "contradict"),
        (["0.5", "1.234", "0,5"], {}, "could be"),
    ],
)
def test_number_errors(column, cells, dialect, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        numbers(column(cells, **dialect), "x")


def test_stray_words_are_told_once(column):
    table = column(["1", "ask", "?"])
    numbers(table, "x")
    numbers(table, " X")
    (notice,) = table.notices
    assert "2 cells without a number, read as missing (first 'ask', line 3)" in notice


@quick
@given(
    cents=st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=8),
    marks=st.sampled_from([",.", ".,", " ,", "'.", "\xa0,"]),
    form=st.sampled_from(["{}", "{} €", "${}"]),
)
def test_formatted_amounts_read_back(column, cents, marks, form):
    spelled = [f"{each / 100:,.2f}".translate(str.maketrans(",.", marks)) for each in cents]
    table = column([form.format(each) for each in spelled])
    expected = [each / 100 for each in cents]
    assert numbers(table, "x").tolist() == expected
    assert [float(cell) for cell in plain_cells(table, "x")] == expected


@quick
@given(
    days=st.lists(st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)), max_size=5),
    form=st.sampled_from(
        ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y"]
    ),
)
def test_formatted_dates_read_back(column, days, form):
    days = [*days, datetime.date(2024, 1, 31)]
    table = column([day.strftime(form) for day in days])
    assert dates(table, "x").tolist() == [(day - datetime.date(1970, 1, 1)).days for day in days]
    assert plain_cells(table, "x") == [day.isoformat() for day in days]


def test_times_and_zones(column):
    noon = ["1970-01-02T12:00:00Z", "1970-01-02 14:00+02:00", "2 Jan 70 12:00 PM"]
    assert_array_equal(dates(column([*noon, "1970-02-31"]), "x"), [1.5, 1.5, 1.5, nan])
    assert_array_equal(dates(column(noon[:2]), "x"), [1.5, 1.5])


def test_a_date_with_two_readings_needs_evidence(column, load):
    with pytest.raises(InputError, match=r"line 3: '01/02/1970' .*Set `date_order`"):
        dates(column(["01/01/1970", "01/02/1970"]), "x")
    assert dates(column(["01/02/1970"], date_order="dmy"), "x") == [31]
    assert dates(column(["01/02/1970"], date_order="mdy"), "x") == [1]
    assert dates(load("id,x,y\n1,01/02/1970,13/01/1970\n"), "x") == [31]


@pytest.mark.parametrize(
    ("cells", "dialect", "message"),
    [
        (["13/01/2024", "01/13/2024"], {}, "one order"),
        (["01/01/2024", "01/13/2024"], {"date_order": "dmy"}, "contradicts"),
        (["2024-01-01", "45306"], {}, "is a number"),
    ],
)
def test_date_errors(column, cells, dialect, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        dates(column(cells, **dialect), "x")


def test_booleans(column):
    table = column(["Yes", "FALSE", "1.0", "", "maybe"])
    assert_array_equal(booleans(table, "x"), [1, 0, 1, nan, nan])
    assert "'maybe', line 6" in table.notices[0]


def test_categories(column, monkeypatch):
    table = column(["É", "e\u0301 ", "1.0", "1", "007", "?", "", "None"])
    codes, values = categories(table, "x")
    assert (codes.tolist(), values) == ([3, 3, 1, 1, 0, -1, -1, 2], ["007", "1", "none", "é"])
    monkeypatch.setattr("dpzv.data.tables.table.MAX_CATEGORIES", 3)
    with pytest.raises(InputError, match="limit is 3"):
        categories(table, "x")


@pytest.mark.slow
@quick
@given(st.text() | st.text("01.,e+-", max_size=6))
def test_a_key_is_its_own_key(text):
    assert category_key(category_key(text)) == category_key(text)


MEASURED = [f"{value}.5" for value in range(40)]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["0", "1"], "number"),
        ([*MEASURED, "ask", "see note"], "number"),
        (MEASURED + ["refused"] * 20, "number"),
        (["1", "2"] + ["?"] * 9, "number"),
        (["1", "2", "3"] * 20 + ["4+"], "category"),
        (["1", "2", "a", "b"] * 5, "category"),
        (["Yes", "no", "?"], "boolean"),
        (["t", "f", "n"], "category"),
        (["yes", "", ""], "category"),
        (["1", "", ""], "category"),
        (["01/02/2024", "03/04/2024", "n/a"], "date"),
        (["1.2.10", "1.3.11"], "category"),
        (["", "n/a"], "dropped"),
        (["5", "5.0"], "dropped"),
        (["a", "A "], "dropped"),
        ([f"name {number}" for number in range(30)], "dropped"),
        ([f"name {number % 12}" for number in range(60)], "category"),
    ],
)
def test_detect(column, cells, kind):
    detected = detect(column(cells), "x", np.arange(len(cells)))
    assert detected.kind == kind
    assert bool(detected.reason) == (kind == "dropped")


def test_detect_sees_only_the_given_rows(column):
    table = column(["1", "2", "a", "b", "a"])
    kinds = [detect(table, "x", np.array(rows)).kind for rows in ([0, 1], [2, 3], [2, 4])]
    assert kinds == ["number", "category", "dropped"]


def test_two_digit_years_come_first_if_stated(column):
    cells = ["24/01/31", "24.2.1", "99-12-05 06:00", "24-Feb-15", "2023-12-05"]
    table = column(cells, date_order="ymd")
    expected = ["2024-01-31", "2024-02-01", "1999-12-05T06:00:00", "2024-02-15", "2023-12-05"]
    assert plain_cells(table, "x") == expected
    unstated = column(cells[:1])
    dates(unstated, "x")
    assert """'24/01/31' is 2031-01-24. If the year comes first, set""" in unstated.notices[0]


def test_dates_that_only_the_year_can_lead_get_advice(column):
    table = column([f"98/01/{day:02}" for day in range(1, 29)])
    assert detect(table, "x", np.arange(28)).kind == "dropped"
    assert 'set `date_order` for this party to "ymd"' in table.notices[0]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("Tue, 3rd Sept. 2024 0:30 am", "2024-09-03T00:30:00"),
        ("31. 1. 2024, 23:59:59,5 GMT-01", "2024-02-01T00:59:59.500000"),
        ("2024年1月31日", "2024-01-31"),
        ("31JAN69", "1969-01-31"),
        ("today 12:00", ""),
        ("0000-01-01", ""),
        ("2024-01-31 13:00 pm", ""),
    ],
)
def test_rare_spellings_of_dates(column, cell, expected):
    assert date_texts(dates(column([cell, "13 May 2024"]), "x"))[0] == expected


def test_the_first_and_last_dates_of_a_database(column):
    assert plain_cells(column(["31/12/9999", "1.1.0001"]), "x") == ["9999-12-31", "0001-01-01"]
