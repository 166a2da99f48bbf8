"""What a model review asks of a vertical run: its curves, lift, confusion matrix and model card."""

from collections.abc import Mapping
from typing import Any

from dpzv.config import SERVER
from dpzv.report.plotting import COLOURS, GREY, PANEL, Plot, drawing, png
from dpzv.report.wording import (
    HEAD_TITLES,
    Bars,
    Table,
    counted,
    sealed_terms,
    share,
    split_sizes,
)
from dpzv.runs.results import Confusion, Decision, Discrimination, VerticalResult
from dpzv.text import figure

_MOST_CLASSES = 12
_LINES = {"private": "--", "refit": "-"}  # told apart in a grey print too


def review(result: VerticalResult) -> dict[str, Any]:
    """The template's values. A result that lacks a field leaves its part out."""
    heads, decision = result.discrimination or {}, result.decision
    confusion = decision and (decision.test or decision.validation)
    return {
        "separation": [_roc_plot(heads), _precision_plot(heads)] if heads else [],
        "ks": _ks(heads),
        "lift": _lift(heads["refit"]) if "refit" in heads else None,
        "confusion": confusion and _confusion(confusion, result.task.classes),
        "threshold_rule": decision and _threshold_rule(decision),
        "importance": _importance(result),
        "card": _model_card(result),
    }


def _roc_plot(heads: Mapping[str, Discrimination]) -> Plot:
    with drawing(*PANEL) as drawn:
        axes = drawn.subplots()
        for head, each in heads.items():
            axes.plot(each.roc.x, each.roc.y, **_style(head))
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1, label="chance")
        axes.set(title="ROC curve", xlabel="false positive rate", ylabel="true positive rate")
        axes.set(xlim=(-0.02, 1), ylim=(0, 1.02))
        axes.legend(loc="lower right")
        return Plot(png(drawn), "ROC curve")


def _precision_plot(heads: Mapping[str, Discrimination]) -> Plot:
    with drawing(*PANEL) as drawn:
        axes = drawn.subplots()
        for head, each in heads.items():
            axes.plot(each.precision_recall.x, each.precision_recall.y, **_style(head))
        axes.axhline(each.positive_rate, color=GREY, linestyle=":", linewidth=1, label="chance")
        axes.set(title="Precision against recall", xlabel="recall", ylabel="precision")
        axes.set(xlim=(0, 1.02), ylim=(0, 1.02))
        axes.legend()
        return Plot(png(drawn), "Precision against recall")


def _style(head: str) -> dict[str, Any]:
    colour = COLOURS[list(HEAD_TITLES).index(head)]
    return {"color": colour, "linestyle": _LINES[head], "label": f"{head} head"}


def _ks(heads: Mapping[str, Discrimination]) -> Table:
    rows = [[HEAD_TITLES[head], figure(d.ks), figure(d.ks_score)] for head, d in heads.items()]
    return Table(["model", "KS", "at the probability"], rows)


def _lift(head: Discrimination) -> Table:
    rows = [
        [
            str(tenth.decile),
            figure(tenth.lowest_score),
            _amount(tenth.rows),
            _amount(tenth.positives),
            share(tenth.rate),
            f"{tenth.lift:.2f}×",
            share(tenth.captured),
        ]
        for tenth in head.lift
    ]
    header = [
        "decile",
        "lowest probability",
        "rows",
        "positives",
        "rate",
        "lift",
        "captured",
    ]
    return Table(header, rows)


def _confusion(counts: Confusion, classes: list[str]) -> Table:
    negative, positive = (f"“{name}”" for name in classes)
    cells = {
        positive: (counts.true_positives, counts.false_negatives),
        negative: (counts.false_positives, counts.true_negatives),
    }
    rows = [[name, *map(_amount, (*pair, sum(pair)))] for name, pair in cells.items()]
    return Table(["true class", f"predicted {positive}", f"predicted {negative}", "all"], rows)


def _amount(value: float) -> str:
    """Weights and ties make fractions of rows."""
    return f"{value:,.1f}".removesuffix(".0") if value >= 1 else f"{value:.2g}"


def _threshold_rule(decision: Decision) -> str:
    if decision.target is None:
        if decision.rule == "default":
            return "That threshold is the default, and server.threshold sets another."
        return "The config states that threshold."
    target = f"a {decision.rule} of {share(decision.target)}"
    if decision.met:
        return f"That threshold was chosen on validation rows, for {target}."
    return f"The config asks for {target}, which the validation rows did NOT reach."


def _importance(result: VerticalResult) -> Bars:
    ranked = sorted((result.importance or {}).items(), key=lambda item: -item[1].share)
    entries = [(party, each.share, share(each.share)) for party, each in ranked]
    return Bars("Share of the refit head's prediction", entries, full=1.0 if entries else None)


def _model_card(result: VerticalResult) -> list[tuple[str, list[str]]]:
    """Each heading with its sentences."""
    versions = ", ".join(f"{name} {version}" for name, version in (result.versions or {}).items())
    return [
        ("Task", [_task(result)]),
        ("Data", _data(result)),
        ("Split", _split(result)),
        ("Method", _method(result)),
        ("Guarantee", [_guarantee(result)]),
        ("Limits", _limits(result)),
        (
            "Versions",
            [f"At the server: {versions}." if versions else "This run did not record them."],
        ),
    ]


def _task(result: VerticalResult) -> str:
    classes = result.task.classes
    if bounds := result.task.label_range:
        return f"Regression of a label from {bounds[0]:g} to {bounds[1]:g}."
    names = ", ".join(f"“{name}”" for name in classes[:_MOST_CLASSES])
    more = f", and {len(classes) - _MOST_CLASSES:,} more" * (len(classes) > _MOST_CLASSES)
    positive = f" The positive class is “{classes[1]}”." if len(classes) == 2 else ""
    return f"Classification into {len(classes):,} classes: {names}{more}.{positive}"


def _data(result: VerticalResult) -> list[str]:
    held = ", ".join(f"{party.rows:,} at {name}" for name, party in result.parties.items())
    lines = [f"{counted(result.rows.total, 'labelled row')} were used. Rows held: {held}."]
    if result.weight_column:
        lines.append(f"“{result.weight_column}” weights the refit head and every metric.")
    return lines


def _split(result: VerticalResult) -> list[str]:
    lines, split = [f"{split_sizes(result.rows)}."], result.split
    if split is None:
        return lines
    if split.by == "date":
        periods = ", ".join(f"{part} from {a} to {b}" for part, (a, b) in split.periods.items())
        lines.append(f"By the date in “{split.column}”: {periods}.")
    else:
        lines.append("At random, without regard to the label.")
    return lines + ["The test rows are those of separate files."] * split.test_file


def _method(result: VerticalResult) -> list[str]:
    clients = ", ".join(name for name in result.parties if name != SERVER)
    protocol = f"The open protocol, with the method {result.method}. Clients send embeddings."
    return [
        sealed_terms(result.sealed) if result.sealed else protocol,
        f"The server has a head on what {clients} sent. The refit head is fitted afterwards "
        "on the true labels, and is the one that predicts by default.",
    ]


def _guarantee(result: VerticalResult) -> str:
    privacy = result.privacy
    if privacy.epsilon is None:
        return f"None: {privacy.not_private_because or 'no ε holds'}."
    against = f", against {privacy.holds_against}" if privacy.holds_against else ""
    return (
        f"ε = {privacy.epsilon:.4g} and δ = {privacy.delta:g}, for {privacy.protects}{against}. "
        "The section “The guarantee” has its exact terms."
    )


def _limits(result: VerticalResult) -> list[str]:
    rows, part = result.rows, result.scored_rows
    scored = rows.test if part == "test" else rows.validation
    lines = [
        f"The scores come from one run, on {counted(scored, f'{part} row')}."
        if scored
        else "No rows were held out, so nothing is known of how well this model predicts."
    ]
    if result.split is not None and result.split.by == "random" and not result.split.test_file:
        lines.append("A random split does not show how the model holds up over time.")
    if lost := result.parties[SERVER].rows_lost:
        lines.append(f"The scores do not speak for the server's {counted(lost, 'unused row')}.")
    lines.append("No ε covers the refit head, its predictions or these scores.")
    return [*lines, "Fairness between groups of people was not measured."]
