"""A result, or the findings of a check, in the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from dpzv.report import wording
from dpzv.report.terminal import say, say_table
from dpzv.report.wording import METRICS, MISSING, counted, split_sizes
from dpzv.text import figure, size

if TYPE_CHECKING:  # `dpzv --help` imports this, and does not wait for pydantic
    from dpzv.runs.results import (
        Disclosure,
        Event,
        Findings,
        PartyFindings,
        Sealed,
        VerticalParty,
        VerticalResult,
    )

_SHOWN = ("accuracy", "auc", "pr_auc", "calibration_error", "rmse", "r2")


def show_result(result: "VerticalResult", control: "VerticalResult | None" = None) -> None:
    """The answer comes first. `control` is the same run with frozen encoders."""
    privacy, parties = result.privacy, result.parties
    say("")
    _show_scores(result, control)
    if learnt := wording.what_is_learnt(privacy):
        say(*(f"{side}: {text}" for side, text in learnt.items()), "")
    if privacy.epsilon is not None:
        budget = f"(ε, δ) = ({privacy.epsilon:.4g}, {privacy.delta:g}), for {privacy.protects}."
        say(" ".join([budget, *wording.epsilon_meaning(privacy)]), "")
    _say_points(privacy.statement)
    _warn_of_open_uploads(parties)
    say_table(
        ["party", "device", "rows lost", "steps", "bytes sent", "bytes received", "peak memory"],
        (
            [
                name,
                "lost" if party.lost else party.device or MISSING,
                f"{party.rows_lost:,}",
                party.steps,
                *map(size, (party.bytes_sent, party.bytes_received, party.peak_memory_bytes)),
            ]
            for name, party in parties.items()
        ),
        left=2,
    )
    closing = (
        f"Method {result.method}, on {split_sizes(result.rows)}, in {result.train_seconds:.1f} s."
    )
    if staleness := result.staleness:
        closing += f" Staleness: mean {staleness.mean:.1f}, at most {staleness.max} steps."
    say(closing)


def show_findings(findings: "Findings") -> None:
    rows, plan = findings.rows, findings.plan
    for name, party in findings.parties.items():
        _show_party(name, party, rows.total if rows else None)
    if rows is None or plan is None:
        say("The overlap and the plan need the other parties: use --check on server and client.")
        return
    say("", f"Privacy plan: method {findings.method}, on {split_sizes(rows)}.")
    if plan.schedule is not None and plan.head_steps is not None:
        say(f"A client takes {plan.schedule.steps:,} steps, the head {plan.head_steps:,}.")
    if plan.events:
        show_events(plan.events)
    own = f"The server's plan gives ε = {figure(plan.epsilon)} at δ = {plan.delta:g}."
    lines = findings.statement or [own]
    if findings.privacy is not None and plan.epsilon is not None:
        lines = lines + wording.epsilon_meaning(findings.privacy)
    _say_points(lines)
    bits = {name: party.disclosed_bits_per_row for name, party in findings.parties.items()}
    _show_disclosure(findings.privacy, findings.sealed, bits)
    _warn_of_open_uploads(findings.parties)
    say("Nothing was trained, and no budget was spent.")


def show_events(events: Sequence["Event"]) -> None:
    say_table(*wording.events_table(events))


def _show_party(name: str, party: "PartyFindings", common: int | None) -> None:
    overlap = "" if common is None else f", {common:,} in the overlap, {party.rows - common:,} lost"
    say("", f"Party {name}: {party.rows:,} rows{overlap}")
    if party.columns:
        say_table(
            ["column", "type", "note", "features"],
            (
                [
                    each.name,
                    each.type,
                    each.dropped_because or "stated" * each.stated,
                    each.features,
                ]
                for each in party.columns
            ),
            left=3,
        )
    if party.measurements is not None and party.columns_used is not None:
        verdict = "are wide enough" if party.uploads_reveal_columns else "are not enough"
        say(
            f"Width {party.width}. Its uploads hold {party.measurements:,} measurements of a row's "
            f"{party.columns_used:,} columns: they {verdict} to reveal the columns to the server "
            "exactly."
        )


def _show_scores(result: "VerticalResult", control: "VerticalResult | None") -> None:
    part, rivals = result.scored_rows, wording.rivals(result)
    heads = result.heads(part)
    models = {"refit head (not private)": heads["refit"], "private head": heads["private"]}
    if control is not None:
        frozen = control.heads(part)
        models |= {f"frozen control, {head} head": frozen[head] for head in ("refit", "private")}
    models |= {name: rival.metrics for name, rival in rivals.items()}
    if keys := [key for key in _SHOWN if key in heads["private"]]:
        say_table(
            [f"on {part} rows", *(METRICS[key] for key in keys)],
            ([name, *(figure(scores[key]) for key in keys)] for name, scores in models.items()),
        )
    lines = [line for line in (wording.main_gain(result), wording.at_threshold(result)) if line]
    if lines:
        say(*lines, "")


def _show_disclosure(
    disclosure: "Disclosure | None", sealed: "Sealed | None", bits: Mapping[str, int | None]
) -> None:
    lines = [f"{side}: {text}" for side, text in wording.what_is_learnt(disclosure).items()]
    if sealed is not None:
        lines.append(wording.sealed_terms(sealed))
    if sent := [f"{counted(n, 'bit')} from {name}" for name, n in bits.items() if n is not None]:
        lines.append(f"Disclosed about each row: {', '.join(sent)}.")
    if lines:
        say(*lines, "")


def _warn_of_open_uploads(parties: Mapping[str, "PartyFindings | VerticalParty"]) -> None:
    if exposed := [name for name, party in parties.items() if party.uploads_reveal_columns]:
        say(
            f"The uploads of {', '.join(exposed)} can reveal their columns to the server. With "
            'method = "sealed" it would get a few bits a row.',
            "",
        )


def _say_points(paragraphs: Iterable[str]) -> None:
    say(*(f"- {text}" for text in paragraphs), "")
