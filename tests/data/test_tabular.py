import numpy as np
import pandas as pd
import pytest

from dpzv.data import encoding
from dpzv.data.dataset import Preprocessing, make_keys
from dpzv.data.tables import read_table
from dpzv.data.tabular import TableDataset, id_columns

ROWS = np.arange(200)


def dataset(stated=None, **columns):
    frame = pd.DataFrame(columns).rename_axis("id").reset_index()
    return TableDataset([read_table("bank", frame, "id")], list(columns), stated)


def encoded(table, rows=ROWS):
    return table.encode(table.fit(rows), ROWS)


def test_every_kind_of_column_becomes_finite_centred_numbers():
    random = np.random.default_rng(0)
    table = dataset(
        amount=np.where(ROWS % 7, random.lognormal(0, 3, 200), np.nan),
        city=random.choice(["Oslo", "Lima", None], 200),
        member=random.choice(["yes", "no"], 200),
        joined=pd.date_range("2020-01-01", periods=200).astype(str),
        constant=1,
        note=[f"remark {n} on it" for n in ROWS],
    )
    kinds = [code.kind for code in table.fit(ROWS).columns]
    assert kinds == ["number", "category", "boolean", "date", "dropped", "dropped"]
    matrix = encoded(table)
    assert matrix.shape == (200, 2 + 3 + 1 + 1)
    assert np.abs(matrix).max() <= 3
    assert np.abs(matrix.mean(0)).max() < 0.2
    assert sum("is dropped" in notice for notice in table.notices) == 2


@pytest.mark.parametrize("wild", [1e9, 1e300])
def test_one_wild_value_leaves_the_rest_of_a_column_alone(wild):
    values = np.random.default_rng(0).normal(size=200)
    clean, spoilt = encoded(dataset(x=values)), encoded(dataset(x=np.append(values[:-1], wild)))
    assert np.abs(clean - spoilt)[:-1].max() < 0.1


def test_nothing_is_fitted_on_held_out_rows():
    def fitted(last):
        return dataset(x=[*range(199), last], city=["a", "b"] * 99 + ["a", f"c{last}"]).fit(
            ROWS[:150]
        )

    assert fitted(5) == fitted(10**6)


def test_stored_preprocessing_handles_unseen_values_in_any_column_order():
    trained = dataset(x=ROWS, city=["Oslo", "Lima"] * 100)
    stored = Preprocessing.model_validate_json(trained.fit(ROWS).model_dump_json())
    new = dataset(CITY=[" oslo", "Atlantis"], X=[0, None]).encode(stored, np.arange(2))
    assert np.array_equal(new[0], encoded(trained)[0])
    assert new[1].tolist() == [0, -0.5, -0.5]


def test_stated_columns_are_not_fitted():
    stated = {
        "x": encoding.stated_range("x", 0, 10),
        "city": encoding.stated_categories("city", ("lima", "oslo")),
    }
    one, other = (dataset(stated, x=ROWS * n, city=["Oslo"] * 200).fit(ROWS) for n in (0, 9))
    assert one == other
    assert not one.fitted


def trained_on(table, **options):
    trained = TableDataset([table], table.names, **options)
    stored = trained.fit(np.arange(len(table.ids))).model_dump_json()
    return Preprocessing.model_validate_json(stored)


def values(preprocessing, *parts):
    """The first column as it is read, before any scaling."""
    new = TableDataset(parts)
    return np.frombuffer(next(new.contents(preprocessing, np.arange(len(new.keys))))).tolist()


def table(**columns):
    return read_table("bank", pd.DataFrame(columns).rename_axis("id").reset_index(), "id")


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        ({"x": ["1.250.000", "3"]}, {"x": ["900.000"]}, 900_000),
        ({"x": ["0,5", "3"]}, {"x": ["1,250"]}, 1.25),
        ({"x": ["7", "3"], "y": ["0,5", "1"]}, {"x": ["1.200"], "y": ["1"]}, 1200),
        ({"x": ["0,5", "3"], "y": ["0.5", "1"]}, {"x": ["1.200"], "y": ["0.5"]}, 1200),
        ({"x": ["01/13/1970", "01/02/1970"]}, {"x": ["01/02/1970"]}, 1),
        ({"x": ["13/01/1970", "01/02/1970"]}, {"x": ["01/02/1970"]}, 31),
        ({"x": ["1.250.000", "3"], "y": [0.5, 1]}, {"x": ["1.200"], "y": ["0.5"]}, 1200),
        ({"x": ["1.250.000", "3"], "y": ["2", "1"]}, {"x": ["1.200"], "y": ["2.0"]}, 1200),
        (
            {"x": ["0.5", "3"], "y": ["0.5", "1"]},
            {"x": ["1,200"], "y": ["0,5"], "z": ["0.5"]},
            1200,
        ),
        # These files prove that they are written in another way.
        ({"x": ["0,5", "3"]}, {"x": ["1.200", "0.5"]}, 1.2),
        ({"x": ["0.5", "3"], "y": ["0.5", "1"]}, {"x": ["1.200"], "y": ["0,5"]}, 1200),
    ],
)
def test_new_rows_are_read_as_training_was(trained, new, expected):
    assert values(trained_on(table(**trained)), table(**new))[0] == expected


def test_a_test_file_is_read_as_the_training_file():
    parts = table(x=["0,5", "3"]), table(x=["1,250"])
    assert values(TableDataset(parts, ["x"]).fit(np.arange(2)), *parts) == [0.5, 3, 1.25]


def test_a_run_that_stored_no_format_reads_each_file_by_itself():
    stored = {"columns": [{"name": "x", "kind": "number", "centre": 1e6, "spread": 1e5}]}
    assert values(Preprocessing.model_validate(stored), table(x=["900.000"])) == [900]


def test_a_column_with_a_stated_range_is_read_as_training_was():
    stored = trained_on(table(x=["1.250.000"]), stated={"x": encoding.stated_range("x", 0, 2e6)})
    assert values(stored, table(x=["900.000"])) == [900_000]


def test_a_file_in_another_format_gets_a_notice():
    new = TableDataset([table(x=["1.200", "0.5"])])
    new.encode(trained_on(table(x=["0,5", "3"])), np.arange(2))
    assert "is read with a decimal point, but had a decimal comma in training" in new.notices[0]


ZIPS = ["02116", "10001", "94110", "?"] * 9


@pytest.mark.parametrize(
    ("cells", "stated", "kind"),
    [
        (ZIPS, None, "category"),
        (ZIPS, "number", "number"),
        ([f"{n:05}" for n in range(36)], None, "number"),
        (["0", "10", "0.5"] * 9, None, "number"),
        ([1, 2, 3] * 9, "category", "category"),
        (pd.Categorical([1, 2, 3] * 9), None, "category"),
        (pd.Categorical(["yes", "no"] * 9), None, "category"),
    ],
)
def test_numbers_that_are_categories(cells, stated, kind):
    (code,) = trained_on(table(x=cells), types={"x": stated}).columns
    assert code.kind == kind
    assert not code.stated


@pytest.mark.parametrize(
    ("step", "zone"), [("D", None), ("6h", None), ("500ms", None), ("6h", "UTC"), ("D", "CET")]
)
def test_timestamps_as_ids_match_their_own_csv(tmp_path, step, zone):
    frame = pd.DataFrame({"id": pd.date_range("2020-01-01", periods=5, freq=step, tz=zone), "x": 1})
    frame.to_csv(tmp_path / "bank.csv", index=False)
    one, other = (TableDataset([read_table("a", s, "id")]) for s in (frame, tmp_path / "bank.csv"))
    assert one.keys == other.keys


def keyed(ids):
    return TableDataset([read_table("bank", pd.DataFrame({"id": ids, "x": 1}), "id")])


def test_ids_are_matched_in_one_spelling_and_given_back_as_written():
    written = ['="007"', "2020-01-01 00:00:00.000000", "7"]
    ours = keyed(written)
    assert ours.keys == keyed(["007", "2020-01-01", "7"]).keys
    assert id_columns(["id"], ours.keys, [ours, keyed(["007"])]) == {"id": written}
    assert ours.locate(make_keys([*written, '="8"'])).tolist() == [0, 1, 2, -1]  # as stored runs


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("'007", "007"),
        ("2020-01-01 00:00", "2020-01-01"),
        ("2020-01-01T06:30", "2020-01-01 06:30:00"),
        ("2020-01-01 06:30:00.000 UTC", "2020-01-01 06:30:00+00:00"),
        ("2020-01-01 06:30:00+01", "2020-01-01 06:30:00+01:00"),
        ("O'Neil", "O'Neil"),
    ],
)
def test_what_exporting_programs_add_to_an_id_does_not_count(written, plain):
    assert keyed([written]).keys == make_keys([plain])


def test_ids_that_differ_only_in_spelling_stay_apart():
    assert keyed(['="7"', "7"]).keys == make_keys(['="7"', "7"])
