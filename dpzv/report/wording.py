"""The names of heads and metrics, and a score as text."""

from collections.abc import Mapping
from typing import Any

from dpzv.report.cells import MISSING
from dpzv.text import figure

Tree = Mapping[str, Any]

HEADS = {"private": "", "refit": "_refit"}  # and what each adds to "validation" or "test"
SUFFIXES = HEADS | {"tuned": "", "untrained": "_untrained"}
HEAD_TITLES = {"private": "Private head", "refit": "Refit head (not private)"}
METRICS = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "pr_auc": "PR-AUC",
    "log_loss": "log loss",
    "perplexity": "perplexity",
    "calibration_error": "calibration error",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}


def score(value: float | None, metric: str) -> str:
    return f"{value:.1%}" if metric == "accuracy" and value is not None else figure(value)


def score_with_spread(spread: Tree | None, metric: str) -> str:
    """The mean over seeds, and the sample standard deviation where there are several."""
    if spread is None:
        return MISSING
    mean = score(spread["mean"], metric)
    if spread["std"] is None:
        return mean
    return f"{mean} ± {score(spread['std'], metric).removesuffix('%')}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
