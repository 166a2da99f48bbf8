"""A vertical audit's plots and pictures."""

import base64
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpzv.report.audit_findings import RECEIVED, best, noise_name, setting_name
from dpzv.report.markup import Html, picture
from dpzv.report.plotting import COLOURS, GREY, MARKERS, PANEL, drawing, format_scores, png
from dpzv.report.wording import METRICS, Tree

_GAP = 1  # pixels between images


def label_plot(title: str, runs: Sequence[Tree], views: Sequence[str], metric: str) -> Html:
    """The best client's score against ε, with a line for each method."""
    runs = [run for run in runs if best(run, *views) is not None]
    epsilons = sorted({run["epsilon"] for run in runs}, key=lambda value: value or np.inf)
    if not runs:
        return Html()
    with drawing(*PANEL) as figure:
        axes = figure.subplots()
        for number, method in enumerate(dict.fromkeys(run["method"] for run in runs)):
            own = [run for run in runs if run["method"] == method]
            places = [epsilons.index(run["epsilon"]) for run in own]
            scores = np.array([best(run, *views) for run in own])
            axes.plot(places, scores, color=COLOURS[number], marker=MARKERS[number], label=method)
            if views == RECEIVED:
                controls = np.array([best(run, "noise") for run in own])
                axes.plot(places, controls, "x", color=COLOURS[number], markersize=8)
        if views == RECEIVED:
            axes.plot([], [], "x", color=GREY, markersize=8, label="noise for replies")
        for view, label, style in ("features", "own features", "--"), ("guess", "blind guess", ":"):
            if (level := best(runs[0], view)) is not None:
                axes.axhline(level, color=GREY, linestyle=style, linewidth=1.2, label=label)
        axes.set_xticks(range(len(epsilons)), [f"{value or np.inf:g}" for value in epsilons])
        axes.set(title=title, xlabel="ε", ylabel=METRICS[metric], xlim=(-0.3, len(epsilons) - 0.7))
        axes.update_datalim([(0, 1)])
        axes.autoscale_view(scalex=False)
        format_scores(axes.yaxis, metric)
        figure.legend(loc="outside lower center", ncols=3)
        return picture(png(figure), title)


def gallery(features: Tree) -> bytes:
    """A PNG: the true images, and below them what each run let the server rebuild."""
    rows = [("the true images", features["originals"])] + [
        (f"{setting_name(run)}{' (this config)' * run['as_configured']}\n{noise_name(run)}", shown)
        for run in features["runs"]
        if (shown := run.get("picture"))
    ]
    with drawing(8, 0.6 * len(rows)) as figure:
        figure.set_layout_engine("none")  # it would cut the labels off
        frame = {"left": 0.27, "right": 1, "bottom": 0, "top": 1, "hspace": 0.05}
        panels = figure.subplots(len(rows), gridspec_kw=frame)
        for axes, (label, shown) in zip(panels, rows, strict=True):
            axes.imshow(
                _side_by_side(shown), cmap="gray", vmin=0, vmax=255, interpolation="nearest"
            )
            axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
            axes.set(xticks=[], yticks=[], frame_on=False)
        return png(figure)


def _side_by_side(shown: Tree) -> NDArray[np.uint8]:
    images = np.frombuffer(base64.b64decode(shown["pixels"]), np.uint8).reshape(shown["shape"])
    apart = np.pad(images, ((0, 0), (0, 0), (0, _GAP), (0, 0)), constant_values=255)
    return np.concatenate(list(apart), axis=1)
