import numpy as np
import pandas as pd
import pytest

from dpzv.data import encoding
from dpzv.data.holding import Preprocessing
from dpzv.data.tables import read_table
from dpzv.data.tabular import TableHolding

ROWS = np.arange(200)


def holding(stated=None, **columns):
    frame = pd.DataFrame(columns).rename_axis("id").reset_index()
    return TableHolding([read_table("bank", frame, "id")], list(columns), stated)


def encoded(table, rows=ROWS):
    return table.encode(table.fit(rows), ROWS)


def test_every_kind_of_column_becomes_finite_centred_numbers():
    random = np.random.default_rng(0)
    table = holding(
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
    clean, spoilt = encoded(holding(x=values)), encoded(holding(x=np.append(values[:-1], wild)))
    assert np.abs(clean - spoilt)[:-1].max() < 0.1


def test_nothing_is_fitted_on_held_out_rows():
    def fitted(last):
        return holding(x=[*range(199), last], city=["a", "b"] * 99 + ["a", f"c{last}"]).fit(
            ROWS[:150]
        )

    assert fitted(5) == fitted(10**6)


def test_stored_preprocessing_handles_unseen_values_in_any_column_order():
    trained = holding(x=ROWS, city=["Oslo", "Lima"] * 100)
    stored = Preprocessing.model_validate_json(trained.fit(ROWS).model_dump_json())
    new = holding(CITY=[" oslo", "Atlantis"], X=[0, None]).encode(stored, np.arange(2))
    assert np.array_equal(new[0], encoded(trained)[0])
    assert new[1].tolist() == [0, -0.5, -0.5]


def test_stated_columns_are_not_fitted():
    stated = {
        "x": encoding.stated_range("x", 0, 10),
        "city": encoding.stated_categories("city", ("lima", "oslo")),
    }
    one, other = (holding(stated, x=ROWS * n, city=["Oslo"] * 200).fit(ROWS) for n in (0, 9))
    assert one == other
    assert not one.fitted
