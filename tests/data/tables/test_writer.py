import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.data.tables import plain_cells, read_table, write_csv
from dpzv.errors import InputError


def test_formulas_are_guarded_and_numbers_are_not(tmp_path):
    path = tmp_path / "out.csv"
    write_csv(path, ["=a", "b"], [["@x", -0.5], ["\t=1", "-1"], ["-1+2", "+1e-3"], ["é", 1e-30]])
    with path.open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=a", "b"],
            ["'@x", "-0.5"],
            ["'=1", "-1"],
            ["'-1+2", "+1e-3"],
            ["é", "1e-30"],
        ]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("'=+-@a1,\"", min_size=1, max_size=4), min_size=1, unique=True))
def test_what_is_written_reads_back(tmp_path_factory, ids):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, ["=id", "-x"], [[each, "=y"] for each in ids])
    table = read_table("bank", path, "=id")
    assert (table.ids, plain_cells(table, "-x")) == (ids, ["=y"] * len(ids))


def test_a_failure_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(path, ["a"], ([1 / number] for number in (1, 0)))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    with pytest.raises(InputError, match="cannot write"):
        write_csv(path / "below.csv", ["a"], [])


def test_only_the_owner_can_read_it(tmp_path):
    path = tmp_path / "out.csv"
    path.touch(0o644)
    write_csv(path, ["a"], [[1]])
    assert path.stat().st_mode & 0o777 == 0o600
