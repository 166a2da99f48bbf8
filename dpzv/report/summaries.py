"""A result, or the findings of a check, as text."""

from collections.abc import Iterable, Mapping
from typing import Any

from dpzv.report.terminal import say, say_table
from dpzv.text import figure, size

_Tree = Mapping[str, Any]
_METRICS = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "pr_auc": "PR-AUC",
    "calibration_error": "calibration error",
    "rmse": "RMSE",
    "r2": "R²",
}


def show_result(result: _Tree, control: _Tree | None = None) -> None:
    rows = result["rows"]
    say("", f"Method {result['method']}, on {_split(rows)}, in {result['train_seconds']:.1f} s.")
    _say_points(result["privacy"]["statement"])
    _show_scores(result, control)
    say_table(
        ["party", "device", "rows lost", "steps", "bytes sent", "bytes received", "peak memory"],
        (
            [name, party["device"] or "lost", f"{party['rows_lost']:,}", party["steps"]]
            + [size(party[key]) for key in ("bytes_sent", "bytes_received", "peak_memory_bytes")]
            for name, party in result["parties"].items()
        ),
        left=2,
    )
    privacy, staleness = result["privacy"], result["staleness"]
    budget = "Not private"
    if privacy["epsilon"] is not None:
        budget = f"(ε, δ) = ({privacy['epsilon']:.4g}, {privacy['delta']:g})"
    say(f"{budget}. Staleness: mean {staleness['mean']:.1f}, at most {staleness['max']} steps.")


def show_findings(findings: _Tree) -> None:
    common = sum(findings["rows"].values()) if "rows" in findings else None
    for name, party in findings["parties"].items():
        overlap = (
            ""
            if common is None
            else f", {common:,} in the overlap, {party['rows'] - common:,} lost"
        )
        say("", f"Party {name}: {party['rows']:,} rows{overlap}")
        if party.get("columns"):
            say_table(
                ["column", "type", "note", "features"],
                (
                    [
                        c["name"],
                        c["type"],
                        c["dropped_because"] or "stated" * c["stated"],
                        c["features"],
                    ]
                    for c in party["columns"]
                ),
                left=3,
            )
        if "width" in party:
            verdict = "are wide enough" if party["uploads_reveal_columns"] else "are not enough"
            say(
                f"Width {party['width']}. Its uploads hold {party['measurements']:,} measurements "
                f"of a row's {party['columns_used']:,} columns: they {verdict} to reveal the "
                "columns to the server exactly."
            )
    if "plan" not in findings:
        say("The overlap and the plan need the other parties: use --check on server and client.")
        return
    plan = findings["plan"]
    say("", f"Privacy plan: method {findings['method']}, on {_split(findings['rows'])}.")
    say(f"A client takes {plan['schedule']['steps']:,} steps, the head {plan['head_steps']:,}.")
    if plan["events"]:
        show_events(plan["events"])
    own = f"The server's plan gives ε = {figure(plan['epsilon'])} at δ = {plan['delta']:g}."
    _say_points(findings.get("statement", [own]))
    say("Nothing was trained, and no budget was spent.")


def show_events(events: Iterable[_Tree]) -> None:
    say_table(
        ["release", "noise multiplier", "count per row", "sampling rate"],
        (
            [e["name"], f"{e['noise_multiplier']:.5g}", e["count"], f"{e['rate']:.4g}"]
            for e in events
        ),
    )


def _show_scores(result: _Tree, control: _Tree | None) -> None:
    part = "test" if result["test"] else "validation"
    models = {"refit head (not private)": result[f"{part}_refit"], "private head": result[part]}
    if control is not None:
        models["frozen control, refit head"] = control[f"{part}_refit"]
        models["frozen control, private head"] = control[part]
    comparison = result["comparison"] or {}
    guess = "majority guess" if result["task"]["classes"] else "mean guess"
    names = {"server_alone": "server alone", "guess": guess}
    rivals = {name: comparison[key] for key, name in names.items() if comparison.get(key)}
    keys = [key for key in _METRICS if key in result[part]]
    if keys:
        say_table(
            [f"on {part} rows", *(_METRICS[key] for key in keys)],
            ([name, *(figure(m[key]) for key in keys)] for name, m in (models | rivals).items()),
        )
    for name, rival in rivals.items():
        if rival["low"] is not None:
            verdict = (
                "better" if rival["low"] > 0 else "worse" if rival["high"] < 0 else "no clear gain"
            )
            say(
                f"Refit head against the {name}: {_METRICS[comparison['metric']]} gain "
                f"{rival['gain']:+.4f} (95% interval {rival['low']:+.4f} to {rival['high']:+.4f}): "
                f"{verdict}."
            )
    say("")


def _split(rows: _Tree) -> str:
    return "{train:,} training, {validation:,} validation and {test:,} test rows".format_map(rows)


def _say_points(paragraphs: Iterable[str]) -> None:
    say(*(f"- {text}" for text in paragraphs), "")
