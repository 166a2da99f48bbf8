"""The end of a run at the server: the refit head, the scores, and the rest of `result.json`."""

import platform
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np

from dpzv.config import SERVER, Config
from dpzv.config.schema import Threshold
from dpzv.data.dataset import TEST, Labels, PartyDataset
from dpzv.models import metrics
from dpzv.models.decisions import USUAL_THRESHOLD, Ranking, confusion, decide
from dpzv.models.refit import Refit, fit_refit
from dpzv.models.task import Task
from dpzv.privacy import accounting
from dpzv.runs import results
from dpzv.runs.directory import PartyFiles
from dpzv.runs.usage import Usage, measure_usage
from dpzv.text import quote
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import PURPOSES, STEP
from dpzv.vertical.explanation import party_importance
from dpzv.vertical.protocol import REFIT_FILE, ServerSide
from dpzv.vertical.refitting import (
    ALONE_FILE,
    RefitRows,
    Sample,
    choose_threshold,
    client_inputs,
    fit,
    forget_fallbacks,
    split_samples,
    write_refit,
)
from dpzv.vertical.spec import AlignedRows, Alignment, ServerSpec, TrainingSpec, protocol_of

_LIBRARIES = "dpzv", "torch", "numpy", "scikit-learn", "dp-accounting", "grpcio", "seal-python"


def evaluate(
    files: PartyFiles,
    config: Config,
    spec: ServerSpec,
    rows: AlignedRows,
    weights: metrics.Weights,
    unmatched: Sample,
    side: ServerSide,
) -> dict[str, Any]:
    """Fit and store the refit head, and score both heads. These are `VerticalResult`'s fields."""
    task, started = spec.task, time.monotonic()
    train, validation, test = split_samples(rows, side.inputs, weights)
    known = RefitRows(train, validation, unmatched)
    refit, alone = _fit(spec, known, config.seed)
    fields: dict[str, Any] = {"refit_seconds": time.monotonic() - started}
    if not config.data.dataset:  # only runs on tables predict
        forget_fallbacks(files)
        known.write(files)
        if alone is not None:
            write_refit(files, ALONE_FILE, alone)
    write_refit(files, REFIT_FILE, refit)

    parts, models = {"validation": validation, "test": test}, {"private": side.head, "refit": refit}
    scores = {
        name: {head: part.scores(model, task) for head, model in models.items()}
        for name, part in parts.items()
    }
    for name, part in parts.items():
        fields[name] = metrics.measure(scores[name]["private"], *part.truth)
        fields[f"{name}_refit"] = metrics.measure(scores[name]["refit"], *part.truth)
    scored, heads = (test, scores["test"]) if len(test) else (validation, scores["validation"])
    if task.outputs == 2:
        joint = {name: its["refit"] for name, its in scores.items()}
        fields["decision"] = _decision(config.server.threshold, task, parts, joint)
        rankings = {head: Ranking.of(its[:, 1], *scored.truth) for head, its in heads.items()}
        fields["discrimination"] = {head: r.curves() for head, r in rankings.items() if r} or None
    shown = scored if len(scored) else train
    fields["importance"] = party_importance(
        refit, refit.mean, shown.inputs, shown.weights, task, spec.own_features, client_inputs(spec)
    )
    if not len(test):
        return fields | {"comparison": None, "calibration": None}

    def rival(its: metrics.Scores) -> results.Rival:
        labels, counted = test.truth
        gain = metrics.gain(heads["refit"], its, labels, config.seed, counted)
        return results.Rival.model_validate(metrics.measure(its, labels, counted) | gain)

    comparison = results.Comparison(
        metric=metrics.headline(task.outputs),
        server_alone=None if alone is None else rival(test.scores(alone, task)),
        server_alone_rows=None if alone is None else len(train) + len(unmatched),
        guess=rival(np.broadcast_to(train.mean(task), heads["refit"].shape)),
    )
    curves = {
        name: metrics.calibration(s, *test.truth) for name, s in heads.items() if task.classes
    }
    return fields | {"comparison": comparison, "calibration": curves or None}


def _fit(spec: ServerSpec, rows: RefitRows, seed: int) -> tuple[Refit, Refit | None]:
    """The refit head, and the server's model without any client if it has columns."""
    task, train = spec.task, rows.train
    targets = task.targets(train.labels).to(train.inputs.device)
    own = spec.own_features
    refit, alone = fit_refit(train.inputs, targets, task, own, seed, train.weights, trees=own > 0)
    if alone is not None and len(rows.unmatched):
        alone = fit(rows.server_alone, spec, seed)
    return refit, alone


def _decision(
    rule: Threshold | None,
    task: Task,
    parts: Mapping[str, Sample],
    scores: Mapping[str, metrics.Scores],
) -> results.Decision:
    threshold = choose_threshold(rule, scores["validation"], parts["validation"]) if rule else None
    counted = {
        name: confusion(decide(scores[name], threshold), *part.truth) if len(part) else None
        for name, part in parts.items()
    }
    ((name, target),) = rule.model_dump(exclude_none=True).items() if rule else [("default", None)]
    met = None
    if target is not None and name != "probability":
        met = ((counted["validation"] or {}).get(name) or 0) >= target - 1e-9
    return results.Decision.model_validate(
        {
            "positive": task.classes[1],
            "threshold": USUAL_THRESHOLD if threshold is None else threshold,
            "rule": name,
            "target": None if met is None else target,
            "met": met,
            **counted,
        }
    )


def decision_notices(decision: results.Decision | None) -> list[str]:
    if decision is None or decision.rule == "default":
        return []
    notices, seen, positive = [], decision.validation or decision.test, quote(decision.positive)
    positives = seen.true_positives + seen.false_negatives if seen else 0
    if decision.met is False and seen and not positives:
        notices.append(f"no validation row has the class {positive}, so the threshold is 0.5")
    elif decision.met is False:
        notices.append(
            f"no threshold gives a {decision.rule} of {decision.target:g} for {positive} on the "
            f"validation rows, so it is {decision.threshold:.3g}"
        )
    if seen and positives > seen.true_negatives + seen.false_positives:
        notices.append(
            f"server.threshold is for {positive}, which is the commoner class. If you meant the "
            "other, list that one second in server.classes."
        )
    return notices


def provenance(
    config: Config, dataset: PartyDataset, labels: Labels, rows: AlignedRows
) -> dict[str, Any]:
    """The fields of `VerticalResult` that say how it came about."""
    counts, periods = rows.alignment.counts, {}
    if labels.times is not None:
        from dpzv.data.tables.date_columns import date_texts
        from dpzv.data.tables.words import number_text

        ends = [counts.train, counts.train + counts.validation]
        parts = np.split(labels.times[dataset.locate(rows.keys)], ends)
        for name, times in zip(("train", "validation", "test"), parts, strict=True):
            if len(times):
                span = np.array([times.min(), times.max()])
                texts = (
                    date_texts(span) if labels.times_are_dates else map(number_text, span.tolist())
                )
                first, last = texts
                periods[name] = first, last
    split = results.Split(
        by="random" if labels.times is None else "date",
        column=config.server.split_by,
        test_file=rows.keys[-1].startswith(TEST),
        periods=periods,
    )
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {"split": split, "weight_column": config.server.weight, "versions": versions}


def describe(
    spec: ServerSpec, alignment: Alignment, side: ServerSide, traffic: Traffic, labels: Labels
) -> dict[str, Any]:
    """The fields of `VerticalResult` that are not scores."""
    terms, plan = spec.terms, spec.terms.privacy
    privacy = results.Privacy(
        # The whole plan's, even if a client left early: it may have chosen when from its replies.
        epsilon=plan.epsilon,
        epsilon_claimed=spec.epsilon_claimed,
        delta=plan.delta,
        neighbours=plan.neighbours,
        protects=spec.protects,
        private=plan.epsilon is not None,
        not_private_because=spec.not_private_because,
        events=[results.Event.of(event) for event in plan.events()],
        label_epsilon=plan.label_epsilon,
        statement=spec.statement(labels.classes_stated),
        **dict(disclosure(terms, spec.offers)),
    )
    return side.describe() | {
        "protocol": protocol_of(terms.method),
        "method": terms.method,
        "method_reason": spec.method_reason,
        "task": results.Task.of(spec.task),
        "rows": results.Rows(**terms.counts.model_dump(), unlabelled=alignment.unlabelled),
        "privacy": privacy,
        "parties": {
            party: _party(party, spec, alignment, side, traffic)
            for party in (*side.clients, SERVER)
        },
    }


def disclosure(terms: TrainingSpec, offers: Mapping[str, Any]) -> results.Disclosure:
    server, clients = terms.learns(offers)
    return results.Disclosure(
        holds_against=terms.holds_against,
        guess_chance=accounting.guess_chance(terms.privacy),
        learns=results.Learns(server=server, clients=clients),
    )


def loss_notices(side: ServerSide) -> list[str]:
    """A crash skips a few of many steps, which hardly shows. A larger share means a poor model."""
    notices = []
    for party in *side.clients, SERVER:
        made, lost = side.steps(party)
        if lost > (made + lost) / 10:
            notices.append(
                f"{lost:,} of the {made + lost:,} steps of "
                f"{'the head' if party == SERVER else repr(party)} were charged, but lost in "
                "interruptions, so the scores may be poor"
            )
    return notices


def training_bytes(traffic: Traffic) -> int:
    """Both ways, over all clients, so far."""
    counts = [*traffic.up.values(), *traffic.down.values()]
    return sum(_by_purpose(kinds)["training"] for kinds in counts)


def _party(
    party: str, spec: ServerSpec, alignment: Alignment, side: ServerSide, traffic: Traffic
) -> results.VerticalParty:
    if party == SERVER:
        fields = measure_usage(side.inputs.device).model_dump()
        fields |= _bytes(sum(traffic.down.values(), Counter()), sum(traffic.up.values(), Counter()))
    else:
        state, shown = side.clients[party], spec.terms.disclosure(party, spec.offers[party])
        fields = dict.fromkeys(Usage.model_fields) | (state.usage or {}) | {"lost": state.lost}
        fields["peak_memory_bytes"] = fields["peak_memory_bytes"] or None  # 0: it was kept back
        fields |= _bytes(traffic.up[party], traffic.down[party])
        fields |= {key: shown[key] for key in shown if key in results.VerticalParty.model_fields}
    (steps, skipped), rows = side.steps(party), alignment.held[party]
    return results.VerticalParty(
        **fields,
        steps=steps,
        steps_skipped=skipped,
        rows=rows,
        rows_lost=rows - alignment.counts.total,
    )


def _by_purpose(kinds: Mapping[str, int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for kind, size in kinds.items():
        totals[PURPOSES.get(kind, "setup")] += size
    return totals


def _bytes(sent: Mapping[str, int], received: Mapping[str, int]) -> dict[str, int]:
    sides = {"sent": _by_purpose(sent), "received": _by_purpose(received)}
    prefixes = {"training": "", "evaluation": "evaluation_", "setup": "setup_"}
    return {
        f"{prefix}bytes_{side}": totals[purpose]
        for purpose, prefix in prefixes.items()
        for side, totals in sides.items()
    } | {"step_bytes_sent": sent.get(STEP, 0), "step_bytes_received": received.get(STEP, 0)}
