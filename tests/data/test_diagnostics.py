import numpy as np
import pandas as pd
import pytest

from dpzv.config import build_config
from dpzv.data import encoding
from dpzv.data.tables import read_table
from dpzv.data.tabular import TableDataset
from dpzv.vertical.inputs import InMemoryInputs, open_client, open_server

X = np.random.default_rng(0).normal(size=200)
Y = np.where(X > 0, "yes", "no")
CITIES = ["Oslo", "Lima"] * 100


def frame(**columns):
    return pd.DataFrame(columns).rename_axis("id").reset_index()


def dataset(cells, stated=None):
    return TableDataset([read_table("bank", frame(x=cells), "id")], ["x"], stated)


def notices(trained, new, stated=None):
    preprocessing = dataset(trained, stated and {"x": stated}).fit(np.arange(len(trained)))
    table = dataset(new)
    table.encode(preprocessing, np.arange(1))  # only the last call counts
    table.encode(preprocessing, np.arange(len(new)))
    return [notice for notice in table.notices if "percent signs" not in notice]


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        (["01", "0A"] * 100, [1, 1], "2 of 2 filled cells that match none"),
        (CITIES, ["Oslo", "Atlantis", None, "Lima"], "(first 'Atlantis', row 2)"),
        (["Y", None] * 100, ["TRUE", "FALSE"], "match none of the categories kept"),
        ([f"c{n % 200}" for n in range(600)], [f"c{n}" for n in range(200)], "100 of 200"),
        (CITIES, [None, None], "is empty in 2 of 2 rows, against 0% in training"),
        (X, [*X[:50], *[None] * 50], "is empty in 50 of 100 rows"),
        (X + 10, X[:20] / 1000, "20 of 20 filled cells outside the range"),
        (X, np.full(100, 2.0).round(), "standard deviations higher"),
        (["a"] * 190 + ["b"] * 10, ["b"] * 50, "'b' is 100% of its cells, and was 5%"),
        ([f"{n}%" for n in range(200)], ["1", "0.5"], "has no unit, but had '%'"),
        ([f"${n}" for n in range(200)], ["5 €"], "has '€', but had '$'"),
        (X, ["5%"], "has '%', but had no unit"),
    ],
)
def test_cells_unlike_training_get_one_notice(trained, new, expected):
    (notice,) = notices(trained, new)
    assert "column 'x'" in notice
    assert expected in notice


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rows", [20, 300])
def test_cells_like_training_get_none(seed, rows):
    random = np.random.default_rng(seed)
    for cells in (
        random.lognormal(0, 2, 2000),
        np.where(random.random(2000) < 0.4, np.nan, random.normal(size=2000)),
        random.random(2000) < 0.02,
        random.choice([*"abcdefgh", None], 2000),
    ):
        assert notices(cells[rows:], cells[:rows]) == []


def test_a_text_column_without_text_gets_a_notice():
    table = dataset(["some words", None, None])
    assert table.texts("x") == ["some words", "", ""]
    assert "column 'x' has no text in 2 of 3 rows" in table.notices[0]


def test_stated_columns_are_compared_with_what_is_stated():
    bounds = encoding.stated_range("x", 0.1, 0.7)
    assert notices(X, [0.1, 0.7], bounds) == []
    assert "1 of 2 filled cells outside the stated range" in notices(X, [0.1, 0.8], bounds)[0]
    listed = encoding.stated_categories("x", ("lima", "quito"))
    assert "none of the stated categories" in notices(CITIES, CITIES, listed)[0]


def opened(party, table, tmp_path=None, test=None, **keys):
    """The notices of a party that has opened its table."""
    if test is not None:
        test.to_csv(tmp_path / "test.csv", index=False)
        keys["test_data"] = str(tmp_path / "test.csv")
    supplied = InMemoryInputs({party: table})
    if party == "server":
        return open_server(build_config({"server": {"label": "y", **keys}}), supplied)[0].notices
    config = build_config({"server": {"label": "y"}, "clients": {party: keys}})
    return open_client(config, party, supplied).notices


@pytest.mark.parametrize("name", ["y", "Y", "y.1", "y_x", "y copy", "_y"])
def test_a_client_is_warned_of_a_feature_named_like_the_label(name):
    table = frame(x=X, y1=X, xy=X, **{name: Y})
    (notice,) = opened("bank", table)
    assert f"'{name}' is a feature, but has the label's name" in notice
    assert opened("bank", table, drop=[name]) == []


@pytest.mark.parametrize("copy", [Y, X > 0, (X < 0) * 1, np.where(X > 0, "closed", None)])
def test_the_server_is_warned_of_a_copy_of_its_classes(copy):
    others = {"x": X, "name": [f"n{n}" for n in range(200)], "near": X > 0.2, "same": 1}
    (notice,) = opened("server", frame(y=Y, outcome=copy, **others))
    assert "'outcome' is a feature, but all but copies the label 'y'" in notice


def test_the_server_is_warned_of_its_target_in_another_unit():
    table = frame(y=X, cents=[f"${100 * x:.0f}" for x in X], near=X + X[::-1] / 4, city=CITIES)
    (notice,) = opened("server", table, label_range=[-9.0, 9.0])
    assert "'cents' is a feature" in notice


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        (frame(x=X, city=CITIES)[:60], "60 of its 60 test rows are also in the training file"),
        (frame(x=[*X[:30], *X[30:] + 9], city=CITIES), "30 of its 200 test rows"),
        (frame(x=[*X[:4], *X[4:] + 9], city=CITIES), "4 of its 200 test rows"),
        (frame(x=X[100:], city=CITIES[100:]), "100 of its 100 test rows"),
        (frame(x=X + 9, city=CITIES), None),
    ],
)
def test_test_rows_that_are_training_rows(tmp_path, test, expected):
    found = opened("bank", frame(x=X, city=CITIES), tmp_path, test)
    assert [expected in notice for notice in found] == [True] * bool(expected)


def test_labels_that_agree_by_chance_are_no_copies(tmp_path):
    assert opened("server", frame(y=Y), tmp_path, frame(y=Y[::-1])) == []
