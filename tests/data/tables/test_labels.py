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


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "TRUE", "0", "FALSE"] * 2, "'0' and 'FALSE'; '1' and 'TRUE'"),
        (["Yes", "Y", "No", "N"] * 2, "'N' and 'No'; 'Y' and 'Yes'"),
        (["spam", "not spam", "not_spam"] * 2, "'not spam' and 'not_spam'"),
        (["M", "Male", "Female"] * 2, "'M' and 'Male'"),
        (["01", "1", "2"] * 2, "'01' and '1'"),
        (["café", "cafe", "bar"] * 2, "'cafe' and 'café'"),
        (["yes", "no"] * 20 + ["yse"] * 2, "'yes' and 'yse'"),
        (["churn", "stay"] * 20 + ["chrun"] * 2, "'chrun' and 'churn'"),
        (["yes", "no", "yes!", "ｎｏ"] * 2, "'yes' and 'yes!'; 'no' and 'ｎｏ'"),
        (["yes", "no", "ye\u200bs"] * 2, "look alike"),
        (["spam", "not_spam"] * 20 + ["not_spma"] * 2, "'not_spam' and 'not_spma'"),
        (["1", "TRUE"] * 2, "'1' and 'TRUE'"),
        (["0", "1", "-"] * 2, "has '-' among its classes"),
        (["a", "b"] * 2 + ["c"], "only one row for 1 of its 3 classes ('c')"),
        ([f"w{n}" for n in range(200)], "only one row for 200 of its 200 classes"),
    ],
)
def test_doubtful_classes_are_kept_with_a_notice(column, cells, expected):
    table = column(cells)
    assert len(read_labels(table, "x", None, None).classes) == len(set(cells))
    (notice,) = table.notices
    assert expected in notice


@pytest.mark.parametrize(
    "classes",
    [
        ["A+", "A", "A-", "B"],
        ["-1", "0", "1", "10"],
        ["+", "-", "0"],
        ["none", "some"],
        ["fraud"] + ["no fraud"] * 20,
        ["<=50K", ">50K"],
        ["cat", "cattle", "dog", "bird"],
        ["class 1", "class 2", "class 11"],
    ],
)
def test_classes_that_are_meant_get_no_notice(column, classes):
    table = column(classes * 2)
    read_labels(table, "x", None, None)
    assert table.notices == []
