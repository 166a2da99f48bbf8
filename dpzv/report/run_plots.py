"""A run's learning curves and calibration."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.ticker import EngFormatter, MaxNLocator

from dpzv.errors import InputError
from dpzv.report.markup import Html, picture
from dpzv.report.plotting import COLOURS, GREY, MARKERS, PANEL, drawing, format_scores, png
from dpzv.report.wording import HEAD_TITLES, METRICS, Tree

Curve = Sequence[tuple[float, float]]

_MOST_POINTS = 400


def read_log(path: Path) -> tuple[list[Tree], Curve]:
    """The evaluations, and the mean loss at each step. A step logged twice counts once."""
    evaluations: dict[int, Tree] = {}
    losses: dict[int, dict[str, float]] = {}
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    for line in lines:
        try:
            row = json.loads(line)
            if row["kind"] == "evaluation":
                evaluations[int(row["step"])] = row
            elif row["kind"] == "step":
                loss = float(row["loss"])
                losses.setdefault(int(row["step"]), {})[row.get("client", "")] = loss
        except (ValueError, KeyError, TypeError):  # a line torn by a crash, or a loss of null
            continue
    curve = [(step + 1.0, fmean(losses[step].values())) for step in sorted(losses)]
    return [evaluations[step] for step in sorted(evaluations)], curve


def validation_plot(
    evaluations: Sequence[Tree],
    x: str,
    metric: str,
    frozen: float | None,
    steps: str = "steps of each client",
) -> Html:
    """Against `x`, "step" or "bytes". `frozen` is the control's score."""
    pairs = ((row.get(x), (row.get("validation") or {}).get(metric)) for row in evaluations)
    curve = [(at, value) for at, value in pairs if at is not None and value is not None]
    if len(curve) < 2:
        return Html()
    title = f"Validation {METRICS[metric]} against {'bytes' if x == 'bytes' else 'steps'}"
    with drawing(*PANEL) as figure:
        axes = figure.subplots()
        marker = "o" if len(curve) <= 40 else ""
        axes.plot(*zip(*curve, strict=True), color=COLOURS[0], marker=marker, label="private head")
        if frozen is not None:
            axes.axhline(frozen, color=GREY, linestyle="--", label="frozen control, at its end")
            axes.legend()
        axes.set(title=title, xlim=(0, None), xlabel=steps)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        if x == "bytes":
            axes.set_xlabel("bytes of training, both ways, all clients")
            axes.xaxis.set_major_formatter(EngFormatter("B"))
        format_scores(axes.yaxis, metric)
        return picture(png(figure), title)


def loss_plot(curve: Curve) -> Html:
    if len(curve) < 2:
        return Html()
    width = -(-len(curve) // _MOST_POINTS)
    windows = [curve[start : start + width] for start in range(0, len(curve), width)]
    steps, losses = ([fmean(point[n] for point in window) for window in windows] for n in (0, 1))
    with drawing(*PANEL) as figure:
        axes = figure.subplots()
        axes.plot(steps, losses, color=COLOURS[0], linewidth=1.4)
        axes.set(title="Training loss", xlabel="steps of each client", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        return picture(png(figure), "Training loss against steps")


def calibration_plot(head: str, bins: Sequence[Tree]) -> Html:
    style, most = list(HEAD_TITLES).index(head), max(row["rows"] for row in bins)
    predicted, observed = ([row[key] for row in bins] for key in ("predicted", "observed"))
    areas = [12 + 160 * row["rows"] / most for row in bins]
    with drawing(*PANEL) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
        axes.plot(predicted, observed, color=COLOURS[style], linewidth=1, alpha=0.5)
        axes.scatter(predicted, observed, areas, COLOURS[style], marker=MARKERS[style], zorder=3)
        axes.set(title=HEAD_TITLES[head], xlim=(-0.04, 1.04), ylim=(-0.06, 1.06))
        axes.set(xlabel="predicted probability", ylabel="observed frequency")
        return picture(png(figure), f"Calibration of the {head} head")
