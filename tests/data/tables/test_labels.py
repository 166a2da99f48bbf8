import itertools

import pytest

from dpzv.data.tables import read_labels
from dpzv.errors import InputError


def test_classes_do_not_depend_on_row_order(column):
    for cells in itertools.permutations(["yes", "Yes.", " YES", "no"]):
        labels = read_labels(column(cells), "x", None, None)
        assert labels.classes == ("no", "YES")
        assert labels.values.tolist() == [int(cell != "no") for cell in cells]


def test_numeric_classes_are_in_numeric_order(column):
    labels = read_labels(column(["10", "2.0", "-1", "2", "", "NA"]), "x", None, None)
    assert labels.classes == ("-1", "2", "10")
    assert labels.values[labels.present].tolist() == [2, 1, 0, 1]
    assert labels.present.tolist() == [True] * 4 + [False] * 2


def test_stated_classes_keep_their_order_and_may_look_missing(column):
    labels = read_labels(column(["na", "None", "EU.", "?"]), "x", ["None", "NA", "EU"], None)
    assert labels.classes == ("None", "NA", "EU")
    assert labels.values[labels.present].tolist() == [1, 0, 2]


def test_regression_labels_are_clamped(column):
    labels = read_labels(column(["-3", "2,5", "99", "?"]), "x", None, (0, 10))
    assert labels.values[labels.present].tolist() == [0, 2.5, 10]
    assert (labels.classes, labels.present[-1]) == ((), False)


@pytest.mark.parametrize(
    ("cells", "classes", "label_range", "message"),
    [
        (["a", "c"], ["a", "b"], None, "line 3: 'c' .* not one of the classes"),
        (["a"], ["a", "A"], None, "both 'a' and 'A'"),
        (["a"], ["a"], None, "`classes` has 1 name"),
        (["a", "A", ""], None, None, "single class"),
        (["", "?"], None, None, "is empty"),
        (["0", "1", "inf"], None, None, "line 4: .*infinite"),
        (range(50), None, None, "`label_range`"),
        (["0.1", "0.7", "2.5"], None, None, "`label_range`"),
        ([f"c{number}" for number in range(1_100)], None, None, "limit of 1,000"),
        (["a", "b"], None, (0, 1), "holds no numbers"),
        (["1"], None, (0, float("nan")), "two finite numbers"),
    ],
)
def test_label_errors(column, cells, classes, label_range, message):
    with pytest.raises(InputError, match=message):
        read_labels(column(cells), "x", classes, label_range)
