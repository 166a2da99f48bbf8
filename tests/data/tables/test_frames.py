import datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dpzv.data.tables import (
    booleans,
    categories,
    dates,
    detect,
    numbers,
    plain_cells,
    read_table,
    write_csv,
)
from dpzv.errors import InputError


@pytest.fixture(params=["frame", "parquet", "xlsx", "csv"])
def through(request, tmp_path):
    """Read a DataFrame after it was saved in each format, under a name that does not tell."""

    def read(frame, index=False, ids="id"):
        path = tmp_path / "table"
        if request.param == "frame":
            return read_table("bank", frame, ids)
        with path.open("wb") as file:
            writer = {"parquet": frame.to_parquet, "xlsx": frame.to_excel, "csv": frame.to_csv}
            writer[request.param](
                file, index=None if index and request.param == "parquet" else index
            )
        return read_table("bank", path, ids)

    read.format = request.param
    return read


FRAME = pd.DataFrame(
    {
        "id": ["007", "NA", "9"],
        "amount": [1.234, None, 5.678],
        "grade": pd.Categorical([" A", "b", None]),
        "active": pd.array([True, None, False], dtype="boolean"),
        "joined": pd.to_datetime(["1970-01-02 00:00", "1970-01-03 12:00", None]),
        "level": [1.0, 2.0, None],
    }
)


def assert_is_the_frame(table):
    assert table.ids == ["007", "NA", "9"]
    kinds = [detect(table, name, np.arange(3)).kind for name in table.names]
    assert kinds == ["number", "category", "boolean", "date", "number"]
    np.testing.assert_array_equal(numbers(table, "amount"), [1.234, np.nan, 5.678])
    np.testing.assert_array_equal(booleans(table, "active"), [1, np.nan, 0])
    np.testing.assert_array_equal(dates(table, "joined"), [1, 2.5, np.nan])
    for name, expected in [("grade", ["a", "b"]), ("level", ["1", "2"])]:
        codes, values = categories(table, name)
        assert (codes.tolist(), values) == ([0, 1, -1], expected)


def test_every_format_gives_the_same_columns(through):
    assert_is_the_frame(through(FRAME))
    assert_is_the_frame(through(FRAME.set_index("id"), index=True))
    assert_is_the_frame(through(FRAME.set_axis([5, 3, 8]), index=True))


def test_cells_read_back_the_same(through, tmp_path):
    table = through(FRAME)
    rows = zip(table.ids, *(plain_cells(table, name) for name in table.names), strict=True)
    write_csv(tmp_path / "cut.csv", ["id", *table.names], rows)
    assert_is_the_frame(read_table("bank", tmp_path / "cut.csv", "id"))


def test_evenly_spaced_index_is_the_id(through):
    frame = pd.DataFrame({"a": [1, 2]}, index=pd.RangeIndex(10, 14, 2, name="id"))
    assert through(frame, index=True).ids == ["10", "12"]


def test_no_rows(through):
    with pytest.raises(InputError, match="no data rows"):
        through(FRAME[:0])


def test_columns_with_no_values_convert_to_any_type(through):
    table = through(pd.DataFrame({"id": [1], "x": [None]}))
    assert all(np.isnan(read(table, "x")).all() for read in (numbers, dates, booleans))
    assert (categories(table, "x")[0].tolist(), plain_cells(table, "x")) == ([-1], [""])


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1001.0, 2.0], ["1001", "2"]),
        ([2**63 + 1, 1], [str(2**63 + 1), "1"]),
        ([10**30, "a", 3.0], [str(10**30), "a", "3"]),
        ([Decimal("10.00"), Decimal("7")], ["10", "7"]),
    ],
)
def test_typed_ids_become_text(ids, expected):
    assert read_table("bank", pd.DataFrame({"id": ids}), "id").ids == expected


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1.0, 2.5], "not whole"),
        ([1.0, 2.0**53], "lost digits"),
        (np.array([1, 2**24], dtype=np.float32), "lost digits"),
        ([1.0, np.nan], "is empty"),
    ],
)
def test_float_ids_that_cannot_be_trusted(ids, message):
    with pytest.raises(InputError, match=f"party 'bank', DataFrame, row 2: .*{message}"):
        read_table("bank", pd.DataFrame({"id": ids, "a": 1}), "id")


def test_unusual_column_types():
    frame = pd.DataFrame(
        {
            "id": [1, 2],
            "lists": [[1], [2]],
            "money": [Decimal("0.1"), Decimal("2.675")],
            "mixed": [1.234, "n/a"],
            "wait": pd.to_timedelta(["1min", "2s"]),
            "zoned": pd.to_datetime(["1970-01-02 02:00+02:00"] * 2),
            "days": [datetime.date(1970, 1, 2), datetime.datetime(1970, 1, 2, 12)],
            7: np.array([0.5, 1], dtype=np.float16),
        }
    )
    table = read_table("bank", frame, "id")
    assert "left out column 'lists'" in table.notices[0]
    for name, values in {
        "money": [0.1, 2.675],
        "mixed": [1.234, np.nan],
        "wait": [60, 2],
        "7": [0.5, 1],
    }.items():
        np.testing.assert_allclose(numbers(table, name), values, rtol=1e-15 * (name == "wait"))
    assert (dates(table, "zoned").tolist(), dates(table, "days").tolist()) == ([1, 1], [1, 1.5])


def test_an_id_of_several_columns_in_every_format(through):
    frame = pd.DataFrame({"shop": [7, 8], "x": [1, 2], "month": ["May", "June"]})
    for table in (
        through(frame, ids=["shop", "month"]),
        through(frame.set_index(["shop", "month"]), True, ["shop", "month"]),
    ):
        assert table.ids == ["7|May", "8|June"]
        assert table.names == ["x"]


@pytest.mark.parametrize("through", ["frame", "parquet"], indirect=True)
@pytest.mark.parametrize("values", [[10, 20, 30], [0.5, 1.5, 2.5], ["1", "2", "3"]])
def test_category_means_category(through, values):
    table = through(pd.DataFrame({"id": range(30), "zip": pd.Categorical(values * 10)}))
    assert detect(table, "zip", np.arange(30)).kind == "category"
    assert categories(table, "zip")[1] == [str(value) for value in values]


DAYS = pd.date_range("1970-01-02", periods=3)
DTYPES = {
    **{
        name: (pd.Series([1, 2, 3]).astype(name), numbers)
        for name in ["int8", "uint64", "float16", "Int64", "Float32", "int64[pyarrow]", "string"]
    },
    "sparse": (pd.arrays.SparseArray([1, 2, 3]), numbers),
    "big-endian": (np.array([1, 2, 3], ">i4"), numbers),
    "long double": (np.array([1, 2, 3], np.longdouble), numbers),
    "bytes": ([b"1", b"2", b"3"], numbers),
    "fractions": ([Fraction(2 * n, 2) for n in (1, 2, 3)], numbers),
    "string view": (
        pd.arrays.ArrowExtensionArray(pa.array(["1", "2", "3"], "string_view")),
        numbers,
    ),
    "durations": ([datetime.timedelta(seconds=1), *pd.to_timedelta([2, 3], "s")], numbers),
    "seconds": (DAYS.as_unit("s"), dates),
    "zoned": (DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"), dates),
    "arrow dates": (pd.Series(DAYS.date).astype("date32[pyarrow]"), dates),
    "periods": (DAYS.to_period("D"), dates),
    "intervals": (pd.interval_range(0, 3), None),
    "cut": (pd.cut([1, 2, 3], 3), None),
    "times": ([datetime.time(hour) for hour in (1, 2, 3)], None),
}


@pytest.mark.parametrize(("values", "reader"), DTYPES.values(), ids=DTYPES)
def test_every_dtype_keeps_its_values(values, reader):
    table = read_table("bank", pd.DataFrame({"id": list("abc"), "x": values}), "id")
    if reader:
        assert reader(table, "x").tolist() == [1, 2, 3]
    else:
        assert sorted(categories(table, "x")[0]) == [0, 1, 2]
    assert len(set(read_table("bank", pd.DataFrame({"x": values}), "x").ids)) == 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1j, 2j], "complex numbers"),
        ([{"a": 1}, {"a": 2}], "left out column 'x'"),
        ([np.zeros(2), np.ones(2)], "left out column 'x'"),
        (pd.Series(["\ud800", "a"], dtype=object), "not valid Unicode"),
        (np.array([0, 2**60], "datetime64[s]"), "column 'x' has a value that cannot be read"),
    ],
)
def test_a_dtype_without_a_reading_gets_a_message(values, message):
    try:
        (said,) = read_table("bank", pd.DataFrame({"id": [1, 2], "x": values}), "id").notices
    except InputError as error:
        said = str(error)
    assert message in said
