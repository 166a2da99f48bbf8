"""The end of a run at the server: the refit head, the scores, and the rest of `result.json`."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dpzv.config import SERVER
from dpzv.data.dataset import Labels
from dpzv.models import metrics
from dpzv.models.refit import apply_in_chunks, fit_refit
from dpzv.privacy import accounting
from dpzv.runs import results
from dpzv.runs.directory import PartyFiles
from dpzv.runs.usage import Usage, measure_usage
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import PURPOSES, STEP
from dpzv.vertical.protocol import REFIT_FILE, ServerSide
from dpzv.vertical.spec import AlignedRows, Alignment, ServerSpec, TrainingSpec, protocol_of


def evaluate(
    files: PartyFiles, spec: ServerSpec, rows: AlignedRows, side: ServerSide, seed: int
) -> dict[str, Any]:
    """Fit and store the refit head, and score both heads. These are `VerticalResult`'s fields."""
    task, counts, inputs = spec.task, spec.terms.counts, side.inputs
    known, started = rows.labels[: counts.train], time.monotonic()
    targets = task.targets(torch.from_numpy(known)).to(inputs.device)
    refit, alone = fit_refit(inputs[: counts.train], targets, task, spec.own_features, seed)
    fields: dict[str, Any] = {"refit_seconds": time.monotonic() - started}
    files.write_tensors(REFIT_FILE, refit.state_dict(), {"layout": refit.layout})

    def scores(model: torch.nn.Module, part: slice) -> metrics.Scores:
        return task.scores(apply_in_chunks(model, inputs[part])).cpu().numpy()

    test = slice(counts.train + counts.validation, None)
    for name, part in ("validation", slice(counts.train, test.start)), ("test", test):
        heads = {"private": scores(side.head, part), "refit": scores(refit, part)}
        fields[name] = metrics.measure(heads["private"], rows.labels[part])
        fields[f"{name}_refit"] = metrics.measure(heads["refit"], rows.labels[part])
    labels, joint = rows.labels[test], heads["refit"]
    if not len(labels):
        return fields | {"comparison": None, "calibration": None}

    def rival(its: metrics.Scores) -> results.Rival:
        figures = metrics.measure(its, labels) | metrics.gain(joint, its, labels, seed)
        return results.Rival.model_validate(figures)

    guess = (
        np.bincount(known, minlength=task.outputs) / len(known) if task.classes else known.mean()
    )
    comparison = results.Comparison(
        metric=metrics.headline(task.outputs),
        server_alone=None if alone is None else rival(scores(alone, test)),
        guess=rival(np.broadcast_to(guess, joint.shape)),
    )
    curves = {name: metrics.calibration(s, labels) for name, s in heads.items() if task.classes}
    return fields | {"comparison": comparison, "calibration": curves or None}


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
