"""A vertical config's audit: its findings in words, which the terminal shares, and its page."""

import base64
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpzv.report.plotting import COLOURS, GREY, MARKERS, PANEL, Plot, drawing, format_scores, png
from dpzv.report.rendering import render
from dpzv.report.wording import METRICS, MISSING, Bars, Table, counted, score
from dpzv.runs.audit_results import (
    ColumnDisclosure,
    FeatureLeakage,
    FeatureRun,
    Gain,
    LabelLeakage,
    LabelRun,
    Picture,
    VerticalAudit,
)

_REPLIES = ("sign", "size")
_VIEWS = {
    "features": "Own features",
    "sign": "Replies' sign",
    "size": "Replies' size",
    "noise": "Either, with noise for replies",
    "encoder": "Trained encoder",
    "encoder_unseen": "Encoder, on rows never trained on",
}
_MOST_COLUMNS = 40
_GAP = 1  # pixels between images


def findings(audit: VerticalAudit) -> list[str]:
    lines = _label_findings(audit.labels) if audit.labels else []
    if audit.features:
        lines += [f"features: {line}" for line in _feature_findings(audit.features)]
        lines += audit.features.notes
    if audit.disclosure:
        lines += [f"features: {line}" for line in _disclosure_findings(audit.disclosure)]
    if audit.sealed and audit.sealed.labels == "encrypted":
        lines.append(
            f"ε holds against {audit.holds_against}, and the audit plays only those. One that "
            "deviates can learn every label."
        )
    return lines + [f"{part}: not measured, since {why}." for part, why in audit.skipped.items()]


def audit_page(audit: VerticalAudit) -> str:
    return render(
        "vertical_audit.html",
        audit=audit,
        inferred=audit.labels and _labels_section(audit.labels),
        rebuilt=audit.features and _features_section(audit.features),
        disclosed=audit.disclosure and _disclosure_section(audit.disclosure),
    )


def _label_findings(labels: LabelLeakage) -> list[str]:
    metric, runs = labels.metric, [run for run in labels.runs if not run.skipped]
    if not runs:
        return []

    def by_epsilon(method: str) -> str:
        own = [run for run in runs if run.method == method]
        scores = [f"{score(r.best(*_REPLIES), metric)} at {_epsilon_name(r.epsilon)}" for r in own]
        control = max((run.best("noise") or 0.0) for run in own)
        return f"{', '.join(scores)} (from noise in their place: up to {score(control, metric)})"

    replying = dict.fromkeys(run.method for run in runs if run.best(*_REPLIES) is not None)
    return [
        f"labels: a client that knows {counted(labels.known, 'label')} infers the rest with "
        f"{METRICS[metric]} up to {score(runs[0].best('features'), metric)} from its own features "
        f"(a blind guess: {score(runs[0].best('guess'), metric)})",
        *(f"labels, from the replies of {method}: {by_epsilon(method)}" for method in replying),
    ]


def _feature_findings(features: FeatureLeakage) -> list[str]:
    if not (runs := [run for run in features.runs if not run.skipped]):
        return []
    own = next((run for run in runs if run.as_configured), runs[0])
    # The same K and width, under the other choices of upload noise.
    alike = [r for r in runs if (r.directions, r.width) == (own.directions, own.width)]
    shares = ", ".join(f"{_share(run.best_r2)} {_noise_name(run)}" for run in alike)
    return [
        f"a server that knows {counted(features.known, 'row')} rebuilds this much of "
        f"a client's features at {_setting_name(own)}: {shares}"
    ]


def _disclosure_findings(disclosure: ColumnDisclosure) -> list[str]:
    lines = []
    for attack in disclosure.attacks:
        if (gain := attack.sealed) is None:
            continue
        line = (
            f"knowing {counted(attack.known, 'row')}, the server's R² on the data of "
            f"{attack.client!r} rises by {gain.mean:.2f}"
        )
        if len(attack.columns) > 1:
            line += f" on average, and by {gain.worst:.2f} on {gain.worst_column!r}"
        lines.append(line + (f" (open protocol: {attack.open.mean:.2f})" if attack.open else ""))
    if disclosure.open_skipped:
        lines.append(f"the open protocol was not run: {disclosure.open_skipped}")
    return lines


def _disclosure_section(disclosure: ColumnDisclosure) -> dict[str, object]:
    def cells(gain: Gain | None) -> list[str]:
        if gain is None:
            return [MISSING] * 2
        return [f"{gain.mean:.2f}", f"{gain.worst:.2f} ({gain.worst_column})"]

    gains = [
        [attack.client, f"{attack.known:,}", *cells(attack.sealed), *cells(attack.open)]
        for attack in disclosure.attacks
    ]
    known = max(attack.known for attack in disclosure.attacks)
    columns = [
        (attack.client, name, r2)
        for attack in disclosure.attacks
        for name, r2 in attack.columns.items()
        if attack.known == known
    ]
    columns.sort(key=lambda entry: entry[2].alone - entry[2].sealed)
    by_column = [
        [
            client,
            name,
            *(MISSING if v is None else f"{v:.2f}" for v in (r2.alone, r2.sealed, r2.open)),
        ]
        for client, name, r2 in columns[:_MOST_COLUMNS]
    ]
    header = ["Sealed: mean gain", "Sealed: worst column", "Open: mean gain", "Open: worst column"]
    return {
        "gains": Table(["Client", "Known rows", *header], gains, 1),
        "known": known,
        "columns": Table(["Client", "Column", "Server alone", "Sealed", "Open"], by_column, 2),
        "left_out": len(columns) - len(by_column),
    }


def _labels_section(labels: LabelLeakage) -> dict[str, object]:
    metric, runs = labels.metric, [run for run in labels.runs if not run.skipped]
    rows = [
        [name, run.method, _epsilon(run)]
        + [score(getattr(run.clients[name], view), metric) for view in _VIEWS]
        for name in (runs[0].clients if runs else ())
        for run in runs
    ]
    plots = (
        _label_plot("From the replies", runs, _REPLIES, metric),
        _label_plot("From the trained encoder", runs, ["encoder"], metric),
    )
    return {
        "table": Table(["Client", "Method", "ε", *_VIEWS.values()], rows, 3),
        "plots": [plot for plot in plots if plot],
        "not_run": [
            (f"{run.method} at {_epsilon_name(run.epsilon)}", run.skipped)
            for run in labels.runs
            if run.skipped
        ],
        "shortened_to": sorted({f"{run.epochs:g}" for run in runs if run.shortened}),
    }


def _features_section(features: FeatureLeakage) -> dict[str, object]:
    runs = [run for run in features.runs if not run.skipped]
    names = list(runs[0].clients) if runs else []
    rows = [
        [
            _setting_name(run) + " (this config)" * run.as_configured,
            "none" if run.upload_epsilon is None else _epsilon_name(run.upload_epsilon),
            f"{max(client.measurements for client in run.clients.values()):,}",
            *(_share(run.clients[name].r2) for name in names),
        ]
        for run in runs
    ]
    return {
        "findings": _feature_findings(features),
        "table": Table(["Setting", "Upload noise", "Numbers sent a row", *names], rows, 2),
        "gallery": features.originals and _gallery(features.originals, features.runs),
        "columns": _columns(runs),
        "not_run": [
            (f"{_setting_name(run)} {_noise_name(run)}", run.skipped)
            for run in features.runs
            if run.skipped
        ],
    }


def _columns(runs: list[FeatureRun]) -> Bars:
    """The worst exposed columns of tables, under the config as it stands."""
    columns = [
        (r2, name, column)
        for run in runs
        for name, client in run.clients.items()
        for column, r2 in client.columns.items()
        if run.as_configured and r2 is not None
    ]
    worst = sorted(columns, key=lambda entry: -entry[0])[:_MOST_COLUMNS]
    title = "Rebuilt under this config, by column"
    if len(worst) < len(columns):
        title += f": the top {len(worst)} of {len(columns):,}"
    return Bars(title, [(f"{name}: {column}", r2, _share(r2)) for r2, name, column in worst])


def _epsilon(run: LabelRun) -> str:
    asked, true = run.epsilon, run.epsilon_accounted
    if asked is None:
        return "inf"
    if true is None:
        return f"{asked:g} (does not hold)"
    return f"{asked:g}" if true <= 1.01 * asked else f"{asked:g} (truly {true:.3g})"


def _share(r2: float | None) -> str:
    """Rounded down, so that 100% means all of it."""
    return MISSING if r2 is None else f"{math.floor(1000 * max(r2, 0) + 0.1) / 10:.1f}%"


def _epsilon_name(epsilon: float | None) -> str:
    return "ε = inf" if epsilon is None else f"ε = {epsilon:g}"


def _noise_name(run: FeatureRun) -> str:
    noise = run.upload_epsilon
    return "without upload noise" if noise is None else f"at upload ε = {noise:g}"


def _setting_name(run: FeatureRun) -> str:
    widths = sorted({client.width for client in run.clients.values()})
    width = f"width {'/'.join(map(str, widths)) or run.width or 'as configured'}"
    return width if run.directions is None else f"K = {run.directions}, {width}"


def _label_plot(
    title: str, runs: Sequence[LabelRun], views: Sequence[str], metric: str
) -> Plot | None:
    """The best client's score against ε, with a line for each method."""
    runs = [run for run in runs if run.best(*views) is not None]
    epsilons = sorted({run.epsilon for run in runs}, key=lambda value: value or np.inf)
    if not runs:
        return None
    with drawing(*PANEL) as figure:
        axes = figure.subplots()
        for number, method in enumerate(dict.fromkeys(run.method for run in runs)):
            own = [run for run in runs if run.method == method]
            places = [epsilons.index(run.epsilon) for run in own]
            scores = np.array([run.best(*views) for run in own])
            axes.plot(places, scores, color=COLOURS[number], marker=MARKERS[number], label=method)
            if views == _REPLIES:
                controls = np.array([run.best("noise") for run in own])
                axes.plot(places, controls, "x", color=COLOURS[number], markersize=8)
        if views == _REPLIES:
            axes.plot([], [], "x", color=GREY, markersize=8, label="noise for replies")
        for view, label, style in ("features", "own features", "--"), ("guess", "blind guess", ":"):
            if (level := runs[0].best(view)) is not None:
                axes.axhline(level, color=GREY, linestyle=style, linewidth=1.2, label=label)
        axes.set_xticks(range(len(epsilons)), [f"{value or np.inf:g}" for value in epsilons])
        axes.set(title=title, xlabel="ε", ylabel=METRICS[metric], xlim=(-0.3, len(epsilons) - 0.7))
        axes.update_datalim([(0, 1)])
        axes.autoscale_view(scalex=False)
        format_scores(axes.yaxis, metric)
        figure.legend(loc="outside lower center", ncols=3)
        return Plot(png(figure), title)


def _gallery(originals: Picture, runs: Sequence[FeatureRun]) -> Plot:
    """The true images, and below them what each run let the server rebuild."""
    rows = [("the true images", originals)] + [
        (f"{_setting_name(run)}{' (this config)' * run.as_configured}\n{_noise_name(run)}", shown)
        for run in runs
        if (shown := run.picture)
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
        return Plot(png(figure), "True and rebuilt images")


def _side_by_side(shown: Picture) -> NDArray[np.uint8]:
    images = np.frombuffer(base64.b64decode(shown.pixels), np.uint8).reshape(shown.shape)
    apart = np.pad(images, ((0, 0), (0, 0), (0, _GAP), (0, 0)), constant_values=255)
    return np.concatenate(list(apart), axis=1)
