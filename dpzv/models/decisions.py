"""Two classes: where to put the threshold, and how well a score separates them.

The second class is the positive one. All of this depends on labels, so it stays with the server.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

USUAL_THRESHOLD = 0.5
_CURVE_POINTS = 60
_SLACK = 1e-12  # a sum of weights that meets a target may fall short of it by rounding


@dataclass(frozen=True)
class Ranking:
    """For each distinct score, from the highest down: the weight of the rows that reach it."""

    scores: Floats
    positives: Floats
    negatives: Floats

    @classmethod
    def of(cls, scores: Floats, labels: NDArray[Any], weights: Floats | None = None) -> Self | None:
        """`scores` are [rows] probabilities. None unless they are finite and both classes occur."""
        weights = np.ones(len(scores)) if weights is None else weights
        scores, labels, weights = (column[weights > 0] for column in (scores, labels, weights))
        if len(np.unique(labels)) < 2 or not np.isfinite(scores).all():
            return None
        distinct, ranks = np.unique(-scores, return_inverse=True)
        positives, negatives = (np.bincount(ranks, weights * (labels == side)) for side in (1, 0))
        return cls(-distinct, positives.cumsum(), negatives.cumsum())

    @property
    def precision(self) -> Floats:
        return self.positives / (self.positives + self.negatives)

    @property
    def recall(self) -> Floats:
        recall: Floats = self.positives / self.positives[-1]
        return recall

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    def for_recall(self, target: float) -> float:
        """The highest threshold that finds this share of the positives."""
        return self._below(int(np.argmax(self.recall >= target - _SLACK)))

    def for_precision(self, target: float) -> float:
        """The lowest threshold with this precision, or with the best one if none has it."""
        enough = self.precision >= min(target, self.precision.max()) - _SLACK
        return self._below(int(np.flatnonzero(enough)[-1]))

    def curves(self) -> dict[str, Any]:
        """The fields of `results.Discrimination`."""
        recall, false_alarms = self.recall, self.negatives / self.negatives[-1]
        roc = _thinned(np.r_[0, false_alarms], np.r_[0, recall])
        gaps = np.abs(recall - false_alarms)
        return {
            "roc": roc,
            "precision_recall": _thinned(recall, self.precision),
            "ks": float(gaps.max()),
            "ks_score": float(self.scores[gaps.argmax()]),
            "positive_rate": float(self.precision[-1]),
            "lift": self._deciles(),
        }

    def _below(self, place: int) -> float:
        """Halfway to the next score, so that rounding moves no tied rows across it."""
        return float((self.scores[place] + np.r_[self.scores, 0][place + 1]) / 2)

    def _deciles(self) -> list[dict[str, float]]:
        """Tied rows that straddle a boundary are shared out, so no order of rows matters."""
        rows = self.positives + self.negatives
        ends, size = np.linspace(0, rows[-1], 11), rows[-1] / 10
        found = np.interp(ends, np.r_[0, rows], np.r_[0, self.positives])
        lowest = self.scores[np.searchsorted(rows, ends[1:] * (1 - _SLACK))]
        return [
            {
                "decile": index + 1,
                "lowest_score": float(lowest[index]),
                "rows": float(size),
                "positives": float(positives),
                "rate": float(positives / size),
                "lift": float(10 * positives / found[-1]),
                "captured": float(found[index + 1] / found[-1]),
            }
            for index, positives in enumerate(np.diff(found))
        ]


def decide(scores: Floats, threshold: float | None) -> NDArray[np.int64]:
    """[rows, classes] probabilities to each row's class. Without a threshold, the likeliest."""
    chosen = scores.argmax(1) if threshold is None else scores[:, 1] >= threshold
    return np.asarray(chosen, np.int64)


def confusion(
    predicted: NDArray[np.int64], labels: NDArray[Any], weights: Floats | None = None
) -> dict[str, float | None]:
    """The fields of `results.Confusion`."""
    counts = np.bincount(2 * labels + predicted, weights, minlength=4).astype(float)
    rejected, false_alarms, missed, found = counts.tolist()
    return {
        "true_positives": found,
        "false_positives": false_alarms,
        "false_negatives": missed,
        "true_negatives": rejected,
        "precision": found / (found + false_alarms) if found + false_alarms else None,
        "recall": found / (found + missed) if found + missed else None,
    }


def _thinned(x: Floats, y: Floats) -> dict[str, list[float]]:
    """Both ends, and points evenly spaced along the curve."""
    if len(x) > _CURVE_POINTS:
        length = np.r_[0, np.hypot(np.diff(x), np.diff(y)).cumsum()]
        marks = np.linspace(0, length[-1], _CURVE_POINTS)[:-1]
        kept = np.unique(np.r_[np.searchsorted(length, marks), len(x) - 1])
        x, y = x[kept], y[kept]
    return {"x": x.round(5).tolist(), "y": y.round(5).tolist()}
