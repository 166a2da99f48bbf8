import math

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import average_precision_score

from dpzv.models import metrics

pytestmark = pytest.mark.filterwarnings("error")


def binary(chances):
    return np.stack([1 - np.array(chances), chances], 1)


def test_two_classes_worked_by_hand():
    found = metrics.measure(binary([0.15, 0.45, 0.35, 0.85]), np.array([0, 0, 1, 1]))
    assert found == pytest.approx(
        {
            "accuracy": 3 / 4,
            "log_loss": -math.log(0.85 * 0.55 * 0.35 * 0.85) / 4,
            "calibration_error": (0.15 + 0.45 + 0.65 + 0.15) / 4,
            "auc": 3 / 4,
            "pr_auc": (1 + 2 / 3) / 2,
        }
    )


def test_a_regression_worked_by_hand():
    found = metrics.measure(np.array([[1.0], [2.0], [6.0]]), np.array([0.0, 2.0, 4.0]))
    assert found == pytest.approx({"rmse": math.sqrt(5 / 3), "mae": 1, "r2": 1 - 5 / 8})


def test_a_class_without_rows_is_left_out_and_a_certain_mistake_stays_finite():
    found = metrics.measure(np.eye(3)[[0, 0]], np.array([0, 2]))
    assert (found["pr_auc"], found["log_loss"]) == pytest.approx((0.5, math.log(1e15) / 2))


@pytest.mark.parametrize(
    ("scores", "labels", "undefined"),
    [
        (binary([0.2, 0.7]), [0, 0], {"auc", "pr_auc"}),
        (binary([0.2]), [1], {"auc"}),
        (binary([0.2, math.nan]), [0, 1], {"log_loss", "auc", "pr_auc"}),
        (np.ones((3, 1)), [0.1] * 3, {"r2"}),
        (np.array([[1.0], [math.nan]]), [0.0, 1.0], {"rmse", "mae", "r2"}),
    ],
)
def test_an_undefined_figure_is_none(scores, labels, undefined):
    found = metrics.measure(scores, np.array(labels))
    assert {name for name, value in found.items() if value is None} == undefined


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("classes", [2, 4])
def test_the_average_precision_agrees_with_scikit_learn(classes, seed):
    random = np.random.default_rng(seed)
    labels, weights = random.integers(classes, size=200), random.integers(4, size=200) / 2
    scores = softmax(random.normal(size=(200, classes)).round() + np.eye(classes)[labels], 1)
    each = [
        average_precision_score(labels == c, scores[:, c], sample_weight=weights)
        for c in range(classes == 2, classes)
    ]
    assert metrics.measure(scores, labels, weights)["pr_auc"] == pytest.approx(np.mean(each))


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_the_bootstraps_own_metrics_agree_with_scikit_learn(outputs):
    random = np.random.default_rng(0)
    labels = random.integers(outputs, size=500) if outputs > 1 else random.normal(size=500)
    scores = random.normal(size=(500, outputs)).round()  # with ties
    if outputs > 1:
        scores = softmax(scores + np.eye(outputs)[labels], 1)
    tracked, measured = metrics.track(scores, labels), metrics.measure(scores, labels)
    assert metrics.headline(outputs) in tracked
    assert tracked == pytest.approx({name: measured[name] for name in tracked})
