"""The page of one run, vertical or fine-tuning."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal

from matplotlib.ticker import EngFormatter, MaxNLocator

from dpzv.config import SERVER
from dpzv.config.loading import flatten, read_toml
from dpzv.errors import InputError
from dpzv.report.plotting import COLOURS, GREY, MARKERS, PANEL, Plot, drawing, format_scores, png
from dpzv.report.rendering import render
from dpzv.report.review import review
from dpzv.report.wording import (
    HEAD_TITLES,
    METRICS,
    MISSING,
    Bars,
    Table,
    capitalised,
    metrics_table,
    rivals,
    verdict,
)
from dpzv.runs.directory import CONFIG_FILE, METRICS_FILE, RESULT_FILE
from dpzv.runs.results import (
    CalibrationBin,
    Document,
    FinetuneResult,
    Metrics,
    Staleness,
    VerticalParty,
    VerticalResult,
)
from dpzv.text import size

Curve = Sequence[tuple[float, float]]

_CONTROL_FOLDER = "frozen.control"
_MOST_LAGS = 12
_MOST_POINTS = 400


class Evaluation(Document):
    """A row of `metrics.jsonl`."""

    step: int
    validation: Metrics
    bytes: int | None = None  # of training so far; a fine-tuning sends none


def vertical_page(result: VerticalResult, folder: Path) -> str:
    path = folder / _CONTROL_FOLDER / RESULT_FILE
    control = VerticalResult.read(path) if path.exists() else None
    heads = result.heads(result.scored_rows)
    metric = next((name for name in ("rmse", "auc") if name in heads["private"]), "accuracy")
    evaluations, losses = read_log(folder / SERVER / METRICS_FILE)
    frozen = control.validation.get(metric) if control else None
    curves = [
        *(_validation_plot(evaluations, x, metric, frozen) for x in ("step", "bytes")),
        _loss_plot(losses),
    ]
    calibration = result.calibration or {}
    return render(
        "vertical.html",
        title=folder.resolve().name,
        result=result,
        metric=metric,
        disclosed=_disclosed(result.parties),
        scores=_scores(result, control),
        gains=_gains(result, control, metric),
        curves=[plot for plot in curves if plot],
        calibration=[
            _calibration_plot(head, bins) for head in HEAD_TITLES if (bins := calibration.get(head))
        ],
        costs=_costs(result.parties),
        cost_charts=_cost_charts(result.parties),
        lags=result.staleness and _lags(result.staleness),
        rows_lost=_rows_lost(result.parties),
        **review(result),
    )


def finetune_page(result: FinetuneResult, folder: Path) -> str:
    metric = "accuracy" if result.task.classes else "log_loss"
    # The log holds the steps between the untrained model and the last one.
    evaluations = [
        Evaluation(step=0, validation=result.validation_untrained),
        *read_log(folder / SERVER / METRICS_FILE)[0],
        Evaluation(step=result.plan.steps, validation=result.validation),
    ]
    curves = (
        _validation_plot(evaluations, "step", each, None, steps="steps")
        for each in dict.fromkeys((metric, "log_loss"))
    )
    models = {
        "validation, untrained": result.validation_untrained,
        "validation, tuned": result.validation,
        "test, untrained": result.test_untrained,
        "test, tuned": result.test,
    }
    words = result.task.label_words
    classes = [[name, words[name]] if words else [name] for name in result.task.classes]
    settings = flatten(read_toml(path)) if (path := folder / CONFIG_FILE).exists() else {}
    return render(
        "finetune.html",
        title=folder.resolve().name,
        result=result,
        metric=metric,
        scores=metrics_table("rows, model", models),
        curves=[plot for plot in curves if plot],
        classes=Table(["class", "label word"] if words else ["class"], classes, 2),
        config=Table(["key", "value"], [[key, str(value)] for key, value in settings.items()], 2),
    )


def _disclosed(parties: Mapping[str, VerticalParty]) -> Table:
    rows = [
        [name, f"{bits:,}"]
        for name, party in parties.items()
        if (bits := party.disclosed_bits_per_row) is not None
    ]
    return Table(["client", "bits a row sent to the server"], rows)


def _scores(result: VerticalResult, control: VerticalResult | None) -> Table:
    part = result.scored_rows
    models = {HEAD_TITLES[head]: scores for head, scores in result.heads(part).items()}
    if control is not None:
        models |= {f"Frozen control, {head} head": s for head, s in control.heads(part).items()}
    models |= {capitalised(name): rival.metrics for name, rival in rivals(result).items()}
    return metrics_table("model", models)


def _gains(result: VerticalResult, control: VerticalResult | None, metric: str) -> Table:
    def gain(value: float | None) -> str:
        if value is None:
            return MISSING
        return f"{100 * value:+.1f}" if metric == "accuracy" else f"{value:+.4f}"

    rows = [
        [
            f"Refit head against the {name}",
            verdict(rival),
            gain(rival.gain),
            f"{gain(rival.low)} to {gain(rival.high)}",
        ]
        for name, rival in rivals(result).items()
    ]
    part = result.scored_rows
    for head, scores in control.heads(part).items() if control else ():
        ours, theirs = result.heads(part)[head].get(metric), scores.get(metric)
        if ours is not None and theirs is not None:
            lead = gain(theirs - ours if metric == "rmse" else ours - theirs)
            name = f"{head.capitalize()} head against frozen encoders"
            rows.append([name, "one run each", lead, MISSING])
    unit = {"accuracy": "accuracy, points", "auc": "AUC", "rmse": "RMSE (a fall)"}[metric]
    return Table(["comparison", "verdict", f"gain in {unit}", "95% interval"], rows, 2)


def _byte_counts(parties: Mapping[str, VerticalParty]) -> dict[str, dict[str, int | None]]:
    """By heading, then by party. A figure that no party has is left out."""
    counts: dict[str, dict[str, int | None]] = {
        "sent": {name: party.bytes_sent for name, party in parties.items()},
        "received": {name: party.bytes_received for name, party in parties.items()},
        "peak memory": {name: party.peak_memory_bytes for name, party in parties.items()},
        "peak CUDA memory": {name: party.peak_cuda_bytes for name, party in parties.items()},
    }
    return {heading: column for heading, column in counts.items() if any(column.values())}


def _costs(parties: Mapping[str, VerticalParty]) -> Table:
    columns = _byte_counts(parties)
    rows = [
        [
            name,
            "lost" if party.lost else party.device or MISSING,
            f"{party.steps:,}",
            f"{party.steps_skipped:,}",
            *(size(column[name]) for column in columns.values()),
            size(party.evaluation_bytes_sent + party.evaluation_bytes_received),
            size(party.setup_bytes_sent + party.setup_bytes_received),
        ]
        for name, party in parties.items()
    ]
    return Table(["party", "device", "steps", "skipped", *columns, "evaluation", "set-up"], rows, 2)


def _cost_charts(parties: Mapping[str, VerticalParty]) -> list[Bars]:
    return [
        Bars(capitalised(heading), [(name, count, size(count)) for name, count in column.items()])
        for heading, column in _byte_counts(parties).items()
    ]


def _lags(staleness: Staleness) -> Bars:
    width, total = staleness.max // _MOST_LAGS + 1, sum(staleness.counts.values())
    bins = dict.fromkeys(range(0, staleness.max + 1, width), 0) if total else {}
    for lag, count in staleness.counts.items():
        bins[int(lag) // width * width] += count
    entries = [
        (str(low) if width == 1 else f"{low} to {low + width - 1}", n, f"{n / total:.1%}")
        for low, n in bins.items()
    ]
    return Bars("Share of replies, by steps ahead", entries)


def _rows_lost(parties: Mapping[str, VerticalParty]) -> Table:
    rows = [
        [name, f"{party.rows:,}", f"{party.rows_lost:,}", f"{party.rows_lost / party.rows:.1%}"]
        for name, party in parties.items()
        if party.rows
    ]
    return Table(["party", "rows held", "rows lost", "share lost"], rows)


def read_log(path: Path) -> tuple[list[Evaluation], Curve]:
    """The evaluations, and the mean loss at each step. A step logged twice counts once."""
    evaluations: dict[int, Evaluation] = {}
    losses: dict[int, dict[str, float]] = {}
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    for line in lines:
        try:
            row = json.loads(line)
            if row["kind"] == "evaluation":
                evaluations[int(row["step"])] = Evaluation.model_validate(row)
            elif row["kind"] == "step":
                loss = float(row["loss"])
                losses.setdefault(int(row["step"]), {})[row.get("client", "")] = loss
        except (ValueError, KeyError, TypeError):  # a line torn by a crash, or a loss of null
            continue
    curve = [(step + 1.0, fmean(losses[step].values())) for step in sorted(losses)]
    return [evaluations[step] for step in sorted(evaluations)], curve


def _validation_plot(
    evaluations: Sequence[Evaluation],
    x: Literal["step", "bytes"],
    metric: str,
    frozen: float | None,
    steps: str = "steps of each client",
) -> Plot | None:
    """`frozen` is the control's score. There is no plot of fewer than two points."""
    pairs = ((getattr(row, x), row.validation.get(metric)) for row in evaluations)
    curve = [(at, value) for at, value in pairs if at is not None and value is not None]
    if len(curve) < 2:
        return None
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
        return Plot(png(figure), title)


def _loss_plot(curve: Curve) -> Plot | None:
    if len(curve) < 2:
        return None
    width = -(-len(curve) // _MOST_POINTS)
    windows = [curve[start : start + width] for start in range(0, len(curve), width)]
    steps, losses = ([fmean(point[n] for point in window) for window in windows] for n in (0, 1))
    with drawing(*PANEL) as figure:
        axes = figure.subplots()
        axes.plot(steps, losses, color=COLOURS[0], linewidth=1.4)
        axes.set(title="Training loss", xlabel="steps of each client", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        return Plot(png(figure), "Training loss against steps")


def _calibration_plot(head: str, bins: Sequence[CalibrationBin]) -> Plot:
    style, most = list(HEAD_TITLES).index(head), max(row.rows for row in bins)
    predicted, observed = [row.predicted for row in bins], [row.observed for row in bins]
    areas = [12 + 160 * row.rows / most for row in bins]
    with drawing(*PANEL) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
        axes.plot(predicted, observed, color=COLOURS[style], linewidth=1, alpha=0.5)
        axes.scatter(predicted, observed, areas, COLOURS[style], marker=MARKERS[style], zorder=3)
        axes.set(title=HEAD_TITLES[head], xlim=(-0.04, 1.04), ylim=(-0.06, 1.06))
        axes.set(xlabel="predicted probability", ylabel="observed frequency")
        return Plot(png(figure), f"Calibration of the {head} head")
