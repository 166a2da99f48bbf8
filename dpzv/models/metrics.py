"""Scores of predictions against labels. They depend on labels, so they stay with the server."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from dpzv.models.decisions import Ranking

Scores = NDArray[np.float64]  # [rows, classes] probabilities, or [rows, 1] values
Labels = NDArray[Any]
Weights = NDArray[np.float64] | None  # one for each row; None counts them alike
Weighted = Callable[[NDArray[np.float64]], float]

_RESAMPLES = 500
_RESAMPLED_ROWS = 20_000_000
_CALIBRATION_BINS = 10
_LEAST_CHANCE = 1e-15


def measure(scores: Scores, labels: Labels, weights: Weights = None) -> dict[str, float | None]:
    """Every metric. One that these rows leave undefined, such as the AUC of one class, is None."""
    scores, labels, weights = _counted(scores, labels, weights)
    if not len(labels):
        return {}
    figures = _regression if scores.shape[1] == 1 else _classification
    return {name: _number(value) for name, value in figures(scores, labels, weights).items()}


def track(scores: Scores, labels: Labels) -> dict[str, float | None]:
    """The RMSE, or the accuracy and any AUC: for loops, in which scikit-learn's checks are slow."""
    if not len(labels):
        return {}
    names = ["accuracy", "auc"] if scores.shape[1] == 2 else [headline(scores.shape[1])]
    return {name: _number(_WEIGHTED[name](scores, labels)(np.ones(len(labels)))) for name in names}


def headline(outputs: int) -> str:
    """The figure by which models are compared."""
    return {1: "rmse", 2: "auc"}.get(outputs, "accuracy")


def gain(
    joint: Scores, rival: Scores, labels: Labels, seed: int, weights: Weights = None
) -> dict[str, float | None]:
    """How much better `joint` is on the headline figure, with a paired 95% bootstrap interval."""
    rival = _counted(rival, labels, weights)[0]
    joint, labels, weights = _counted(joint, labels, weights)
    name, rows = headline(joint.shape[1]), len(labels)
    metric = _WEIGHTED[name]
    ours, theirs, sign = metric(joint, labels), metric(rival, labels), -1 if name == "rmse" else 1
    random = np.random.default_rng(seed)
    draws = []
    for _ in range(max(100, min(_RESAMPLES, _RESAMPLED_ROWS // rows))):
        drawn = np.bincount(random.integers(rows, size=rows), minlength=rows) * weights
        draws.append(sign * (ours(drawn) - theirs(drawn)))
    defined = [draw for draw in draws if not math.isnan(draw)] or [math.nan]
    low, high = np.quantile(defined, [0.025, 0.975])
    value = sign * (ours(weights) - theirs(weights))
    return {"gain": _number(value), "low": _number(low), "high": _number(high)}


def calibration(scores: Scores, labels: Labels, weights: Weights = None) -> list[dict[str, float]]:
    """Predicted against observed frequency: of the second class if binary, else of the top one."""
    return [row for row, _ in _calibration_bins(*_counted(scores, labels, weights))]


def _counted(
    scores: Scores, labels: Labels, weights: Weights
) -> tuple[Scores, Labels, NDArray[np.float64]]:
    """The rows that have any weight."""
    if weights is None:
        return scores, labels, np.ones(len(labels))
    return scores[weights > 0], labels[weights > 0], weights[weights > 0]


def _calibration_bins(
    scores: Scores, labels: Labels, weights: NDArray[np.float64]
) -> list[tuple[dict[str, float], float]]:
    """Each bin, with its share of the weight."""
    chosen = np.ones(len(labels), int) if scores.shape[1] == 2 else scores.argmax(1)
    predicted, observed = scores[np.arange(len(labels)), chosen], labels == chosen
    bins = np.minimum(np.nan_to_num(predicted) * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(
        int
    )
    return [
        (
            {
                "predicted": float(np.average(np.nan_to_num(predicted[own]), weights=weights[own])),
                "observed": float(np.average(observed[own], weights=weights[own])),
                "rows": int(own.sum()),
            },
            float(weights[own].sum() / weights.sum()),
        )
        for own in (bins == index for index in np.unique(bins))
    ]


def _regression(scores: Scores, labels: Labels, weights: NDArray[np.float64]) -> dict[str, float]:
    if not np.isfinite(scores).all():
        return dict.fromkeys(("rmse", "mae", "r2"), math.nan)
    return {
        "rmse": metrics.root_mean_squared_error(labels, scores[:, 0], sample_weight=weights),
        "mae": metrics.mean_absolute_error(labels, scores[:, 0], sample_weight=weights),
        "r2": metrics.r2_score(labels, scores[:, 0], sample_weight=weights)
        if np.ptp(labels)
        else math.nan,
    }


def _classification(
    scores: Scores, labels: Labels, weights: NDArray[np.float64]
) -> dict[str, float]:
    classes, present = scores.shape[1], np.unique(labels)
    bins = _calibration_bins(scores, labels, weights)
    figures = {
        "accuracy": metrics.accuracy_score(labels, scores.argmax(1), sample_weight=weights),
        "log_loss": math.nan,
        "calibration_error": sum(
            share * abs(row["predicted"] - row["observed"]) for row, share in bins
        ),
        **({"auc": math.nan} if classes == 2 else {}),
        "pr_auc": math.nan,
    }
    if not np.isfinite(scores).all():  # a model that diverged
        return figures
    floored = np.maximum(scores, _LEAST_CHANCE)
    figures["log_loss"] = metrics.log_loss(
        labels, floored, sample_weight=weights, labels=np.arange(classes)
    )
    if classes == len(present) == 2:
        figures["auc"] = metrics.roc_auc_score(labels, scores[:, 1], sample_weight=weights)
    if len(positives := present[present == 1] if classes == 2 else present):
        # A run measures while its clients wait, and scikit-learn's checks for each class are slow.
        ranked = (Ranking.of(scores[:, c], labels == c, weights) for c in positives)
        figures["pr_auc"] = np.mean([one.average_precision if one else 1.0 for one in ranked])
    return figures


def _number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


# A bootstrap scores hundreds of weightings of the same rows. These do the shared work once.


def _accuracy(scores: Scores, labels: Labels) -> Weighted:
    right = scores.argmax(1) == labels
    return lambda weights: float(np.average(right, weights=weights))


def _rmse(scores: Scores, labels: Labels) -> Weighted:
    squares = np.square(scores[:, 0] - labels)
    return lambda weights: math.sqrt(np.average(squares, weights=weights))


def _auc(scores: Scores, labels: Labels) -> Weighted:
    """The rows are ranked once, so that each of a bootstrap's weightings takes linear time."""
    ranks = np.unique(scores[:, 1], return_inverse=True)[1]

    def weighted(weights: NDArray[np.float64]) -> float:
        negative, positive = (np.bincount(ranks, weights * (labels == side)) for side in (0, 1))
        pairs = negative.sum() * positive.sum()
        return float(positive @ (negative.cumsum() - negative / 2) / pairs) if pairs else math.nan

    return weighted


_WEIGHTED = {"rmse": _rmse, "auc": _auc, "accuracy": _accuracy}
