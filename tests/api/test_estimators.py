"""The estimators follow scikit-learn."""

import copy
import gc
import tempfile

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dpzv

X = np.random.default_rng(0).normal(size=(200, 3))
FRAME = pd.DataFrame(X, columns=["id", "label", "age"], index=np.arange(200)[::-1])
SIGN = X[:, 0] > X[:, 2]
SEEDED = {"privacy.insecure_noise_seed": 0}
OPEN = SEEDED | {"method": "frozen", "head.steps": 5}


@pytest.fixture(autouse=True)
def folders(monkeypatch, tmp_path):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("dpzv-*"))


def test_the_default_is_sealed_and_classes_keep_their_spelling_and_order():
    y = np.array(["a", "None", "A"])[np.digitize(X[:, 0] - X[:, 2], [-0.6, 0.6])]
    model = dpzv.VerticalClassifier({"bank": ["id"]}, epsilon=8).fit(FRAME, y)
    privacy = model.result_["privacy"]
    assert (model.result_["method"], privacy["holds_against"]) == ("sealed", "any client")
    assert 7.5 < privacy["epsilon"] <= 8
    assert model.classes_.tolist() == ["A", "None", "a"]
    assert model.score(FRAME, y) > 0.75
    probabilities = model.predict_proba(FRAME[:12])
    assert probabilities.sum(1) == pytest.approx(1)
    assert model.classes_[probabilities.argmax(1)].tolist() == model.predict(FRAME[:12]).tolist()
    with pytest.raises(ValueError, match="same order"):
        model.predict(FRAME[FRAME.columns[::-1]])


@pytest.mark.slow
def test_a_pipeline_is_cross_validated_and_leaves_no_folder(folders):
    model = dpzv.VerticalClassifier({"a": [0], "b": slice(1, None)}, settings=OPEN)
    pipeline = make_pipeline(StandardScaler(), model)
    pipeline.set_params(verticalclassifier__epsilon=np.inf)
    assert cross_val_score(pipeline, X, SIGN, cv=2, scoring="roc_auc").min() > 0.95
    gc.collect()
    assert folders() == []


def test_a_copy_outlives_its_original_and_a_clone_is_unfitted(folders):
    settings = OPEN | {"server": {"classes": [30, 2, 7], "class_weights": {30: 2}}}
    model = dpzv.VerticalClassifier({"a": [0, -1]}, np.inf, settings)
    model.fit(X, np.where(SIGN, 30, 2).astype(np.int8))
    assert model.classes_.tolist() == [2, 7, 30]
    assert clone(model).get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        clone(model).predict(X)
    twin = copy.deepcopy(model)
    with pytest.raises(ValueError, match="at least 30"):
        model.fit(X[:20], np.where(SIGN, 30, 2)[:20])
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert folders() == [twin.run_]
    predictions = twin.predict(X)
    assert predictions.dtype == np.int8
    assert ((predictions == 30) == SIGN).mean() > 0.9


def test_the_regressor_needs_its_range_and_learns():
    y = 50 + 10 * (X[:, 0] - X[:, 2])
    model = dpzv.VerticalRegressor({"a": [0]}, epsilon=8, settings=SEEDED)
    with pytest.raises(dpzv.InputError, match="label_range is required"):
        model.fit(X, y)
    assert model.set_params(label_range=(0, 100)).fit(X, y).score(X, y) > 0.8


@pytest.mark.parametrize(
    ("parties", "rows", "y", "shown"),
    [
        ({"a": ["agee"]}, FRAME, SIGN, "'agee', which is not among"),
        ({"a": ["age"]}, X, SIGN, "set_output"),
        ({"a": [3]}, X, SIGN, "not among the 3"),
        ({"a": [True, False, True]}, X, SIGN, "not among"),
        ({"a": ["age"], "b": [2]}, FRAME, SIGN, "both have the column 'age'"),
        ({"a": []}, X, SIGN, "has no columns"),
        ({"server": [0]}, X, SIGN, "parties must map"),
        ({"a": [0]}, X, SIGN[1:], "y has 199"),
        ({"a": [0]}, X, np.ones(200), "one class"),
        ({"a": [0]}, X, X[:, 0], "continuous"),
    ],
)
def test_bad_input_is_a_value_error_that_names_its_cause(parties, rows, y, shown, folders):
    with pytest.raises(ValueError, match=shown):
        dpzv.VerticalClassifier(parties).fit(rows, y)
    assert folders() == []
