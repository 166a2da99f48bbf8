"""The end of a run at the server: the refit head, the stored heads, and `result.json`."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dpzv.config import SERVER
from dpzv.models import metrics
from dpzv.models.refit import apply_in_chunks, fit_refit
from dpzv.privacy.releases import Releases
from dpzv.runs.directory import PartyFiles
from dpzv.runs.usage import Usage, measure_usage
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import PURPOSES
from dpzv.vertical.open.guarantee import guarantee, reveals_columns
from dpzv.vertical.open.server import Trainer
from dpzv.vertical.open.spec import HEAD, ServerSpec
from dpzv.vertical.planning import Aligned, Alignment

HEAD_FILE = "head.safetensors"
REFIT_FILE = "refit.safetensors"


def conclude(
    folder: PartyFiles, setup: ServerSpec, aligned: Aligned, trainer: Trainer, seed: int
) -> dict[str, Any]:
    """Fit the refit head, store both heads, and score them on the held-out rows."""
    task, counts, inputs = setup.task, setup.terms.counts, trainer.cache.values
    folder.write_tensors(HEAD_FILE, trainer.head.state_dict())
    started = time.monotonic()
    targets = task.targets(torch.from_numpy(aligned.labels[: counts.train])).to(inputs.device)
    refit, alone = fit_refit(inputs[: counts.train], targets, task, setup.own_features, seed)
    outcome: dict[str, Any] = {"refit_seconds": time.monotonic() - started}
    folder.write_tensors(REFIT_FILE, refit.state_dict(), {"layout": refit.layout})

    def scores(model: torch.nn.Module, rows: slice) -> metrics.Scores:
        return task.scores(apply_in_chunks(model, inputs[rows])).cpu().numpy()

    test = slice(counts.train + counts.validation, None)
    for name, rows in ("validation", slice(counts.train, test.start)), ("test", test):
        outcome[name] = metrics.measure(scores(trainer.head, rows), aligned.labels[rows])
        outcome[f"{name}_refit"] = metrics.measure(scores(refit, rows), aligned.labels[rows])
    labels, known = aligned.labels[test], aligned.labels[: counts.train]
    if not len(labels):
        return outcome | {"comparison": None, "calibration": None}
    joint = scores(refit, test)
    guess = (
        np.bincount(known, minlength=task.outputs) / len(known) if task.classes else known.mean()
    )
    rivals = {"guess": np.broadcast_to(guess, joint.shape)}
    if alone is not None:
        rivals["server_alone"] = scores(alone, test)
    outcome["comparison"] = {"metric": metrics.headline(task.outputs), "server_alone": None} | {
        name: metrics.measure(rival, labels) | metrics.gain(joint, rival, labels, seed)
        for name, rival in rivals.items()
    }
    heads = {"private": scores(trainer.head, test), "refit": joint}
    curves = {name: metrics.calibration(s, labels) for name, s in heads.items() if task.classes}
    return outcome | {"calibration": curves or None}


def describe(
    setup: ServerSpec,
    alignment: Alignment,
    trainer: Trainer,
    traffic: Traffic,
    classes_stated: bool,
) -> dict[str, Any]:
    """Everything in `result.json` that is not a score."""
    terms, releases = setup.terms, trainer.releases
    plan = terms.plan
    parties = {}
    for name, seat in trainer.seats.items():
        offer = setup.offers[name]
        parties[name] = {
            **(seat.usage or dict.fromkeys(Usage.model_fields)),
            "steps": releases.next_index(name) - releases.lost(name),
            "steps_skipped": releases.lost(name),
            "lost": seat.lost,
            "width": offer.width,
            "uploads_reveal_columns": reveals_columns(terms, name, offer),
            **_bytes(traffic.up[name], traffic.down[name]),
        }
        if offer.upload_noise:
            parties[name] |= dict.fromkeys(("peak_memory_bytes", "peak_cuda_bytes"))
    parties[SERVER] = {
        **measure_usage(trainer.cache.values.device).model_dump(),
        "steps": releases.next_index(HEAD) - releases.lost(HEAD),
        "steps_skipped": releases.lost(HEAD),
        **_bytes(sum(traffic.down.values(), Counter()), sum(traffic.up.values(), Counter())),
    }
    for name, held in alignment.held.items():
        parties[name] |= {"rows": held, "rows_lost": held - terms.counts.total}
    lags: Counter[int] = sum((seat.staleness for seat in trainer.seats.values()), Counter())
    # The whole plan's, even if a client left early: it may have chosen when from its replies.
    epsilon = plan.epsilon
    return {
        "method": terms.method,
        "method_reason": setup.method_reason,
        "task": setup.task.model_dump(),
        "rows": terms.counts.model_dump() | {"unlabelled": alignment.unlabelled},
        "privacy": {
            "epsilon": epsilon,
            "epsilon_claimed": plan.epsilon_claimed,
            "delta": plan.delta,
            "neighbours": "replace-one",
            "protects": setup.protects,
            "private": epsilon is not None,
            "not_private_because": setup.not_private_because,
            "events": [event.model_dump() for event in plan.privacy.events()],
            "label_epsilon": plan.label_epsilon,
            "statement": guarantee(setup, epsilon, classes_stated),
        },
        "plan": plan.model_dump(exclude={"epsilon", "epsilon_claimed", "clients"})
        | {"directions": terms.directions, "rate": terms.rate},
        "staleness": {
            "bound": trainer.max_staleness if np.isfinite(trainer.max_staleness) else None,
            "max": max(lags, default=0),
            "mean": sum(lag * count for lag, count in lags.items()) / max(lags.total(), 1),
            "counts": {str(lag): lags[lag] for lag in sorted(lags)},
        },
        "parties": parties,
    }


def loss_notices(releases: Releases, limits: Mapping[str, int]) -> list[str]:
    """A crash skips a few steps, which hardly shows. Many more mean a poor model."""
    return [
        f"{lost:,} of the {limit:,} steps of {'the head' if stream == HEAD else repr(stream)} were "
        "charged, but lost in interruptions, so the scores may be poor"
        for stream, limit in limits.items()
        if (lost := releases.lost(stream)) > max(limit / 10, 1)
    ]


def training_bytes(traffic: Traffic) -> int:
    """Both ways, over all clients, so far."""
    counts = [*traffic.up.values(), *traffic.down.values()]
    return sum(_by_purpose(kinds)["training"] for kinds in counts)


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
    } | {"step_bytes_sent": sent.get("step", 0), "step_bytes_received": received.get("step", 0)}
