"""Label inference: what a client that follows the protocol can infer, given a few known labels.

Its runs use the real labels, so they cost budget.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpzv.audits.least_squares import r2_score, ridge_predictions
from dpzv.audits.open_games import gradient_estimates, leading_rows
from dpzv.audits.options import Options
from dpzv.audits.pool import AttackPool, Found
from dpzv.audits.runner import AuditRunner, OpenRun, known_count, require_budget, sample_of, varied
from dpzv.config import Config
from dpzv.config.methods import public_name
from dpzv.errors import InputError
from dpzv.models import metrics
from dpzv.models.deep import DeepEncoder
from dpzv.models.refit import apply_in_chunks
from dpzv.models.task import Task
from dpzv.runs.audit_results import LabelLeakage, LabelRun, LabelScores
from dpzv.transport.messages import FILL, HOLDOUT, STEP, Message
from dpzv.vertical.open.hyperparameters import derive_plan
from dpzv.vertical.open.methods import load_method, method_class
from dpzv.vertical.open.methods.base import Upload
from dpzv.vertical.open.plan import OpenPlan
from dpzv.vertical.open.spec import OpenServerSpec

_SCORED_ROWS = 2000
_DRAWS = 3  # of the known rows
_EARLY_EPOCHS = 20  # kept one by one; later replies count in the mean only
_METHODS = ("split", "vafl", "dpzv")
_LOOSER = (8.0, math.inf)
# What suits the config's own method would only handicap another.
_TUNED = ("privacy.clip", "privacy.head_share", "train.rate", "train.directions")


class PlannedRun(NamedTuple):
    method: str
    epsilon: float
    config: Config | None = None
    plan: OpenPlan | None = None
    shortened: bool = False
    skipped: str | None = None


def plan_label_runs(config: Config, spec: OpenServerSpec, options: Options) -> list[PlannedRun]:
    """Under a lifetime budget, only the config's own method and ε are run unless more are named."""
    rivals, looser = ((), ()) if config.privacy.ledger else (_METHODS, _LOOSER)
    epsilons = sorted(options.epsilons or {config.privacy.epsilon, *looser})
    methods = options.methods or dict.fromkeys((*rivals, config.method or spec.terms.method))
    for method in methods:
        load_method(method)
    runs = [
        _plan_run(config, spec, method, epsilon, options)
        for method in methods
        # Clients that never train are the same at every ε.
        for epsilon in (epsilons if method_class(method).trains_encoders() else epsilons[:1])
    ]
    remedy = (
        "Ask for fewer with audit.methods and audit.epsilons, or for none with "
        "--set audit.parts=bound,features."
    )
    require_budget(config, [run.plan.privacy for run in runs if run.plan], "label leakage", remedy)
    return runs


def label_leakage(
    pool: AttackPool,
    runs: Sequence[PlannedRun],
    spec: OpenServerSpec,
    clients: Sequence[str],
    options: Options,
) -> Callable[[], LabelLeakage]:
    """Submit the runs. Call what it returns to have them made."""
    task, rows = spec.task, _rows(spec, options)
    known = known_count(options.known_labels, rows)
    metric = metrics.headline(task.outputs) if task.classes else "r2"

    def submit(number: int, run: PlannedRun) -> Callable[[], LabelRun]:
        config, plan = run.config, run.plan
        epsilon = run.epsilon if math.isfinite(run.epsilon) else None
        if config is None or plan is None:
            return lambda: LabelRun(method=run.method, epsilon=epsilon, skipped=run.skipped)
        scores = pool.submit(infer_labels, config, clients, known, bool(config.privacy.ledger))

        def measure() -> LabelRun:
            title = f"labels, run {number} of {len(runs)}: {run.method}, ε = {run.epsilon:g}"
            pool.runner.announce(title)
            return LabelRun(
                method=run.method,
                epsilon=epsilon,
                skipped=None,
                epsilon_accounted=plan.epsilon,
                epochs=plan.schedule.steps / plan.schedule.batches,
                shortened=run.shortened,
                clients=scores(),
            )

        return measure

    pending = [submit(number, run) for number, run in enumerate(runs, 1)]
    return lambda: LabelLeakage(
        metric=metric, rows=rows, known=known, runs=[measure() for measure in pending]
    )


def _rows(spec: OpenServerSpec, options: Options) -> int:
    return min(options.label_rows, spec.terms.counts.train)


def _plan_run(
    config: Config, spec: OpenServerSpec, method: str, epsilon: float, options: Options
) -> PlannedRun:
    changes: dict[str, Any] = {"method": method, "privacy.epsilon": epsilon, "train.evaluations": 0}
    changes |= sample_of(spec.terms.counts, options.label_rows)
    counts = spec.terms.counts.model_copy(update={"train": _rows(spec, options)})
    if public_name(method) != spec.terms.method:
        changes |= dict.fromkeys(_TUNED) | {"privacy.accounting": "strict"}
        changes["upload.epsilon"] = math.inf  # which first-order methods refuse

    def planned() -> tuple[Config, OpenPlan]:
        changed = varied(config, changes)
        return changed, derive_plan(changed, counts, spec.task, spec.offers).terms.plan

    try:
        changed, plan = planned()
        schedule = plan.schedule
        steps = (
            max(options.most_replies // len(plan.clients) // schedule.batches, 1) * schedule.batches
        )
        if steps >= schedule.steps:
            return PlannedRun(public_name(method), epsilon, changed, plan)
        changes["train.steps"] = steps
        return PlannedRun(public_name(method), epsilon, *planned(), shortened=True)
    except InputError as error:
        return PlannedRun(public_name(method), epsilon, skipped=str(error))


def infer_labels(runner: AuditRunner, config: Config, clients: Sequence[str], known: int) -> Found:
    """One real run on the real labels, and each of `clients`' `LabelScores` in it."""
    with runner.open(config) as run:
        seen = _ClientViews(run, clients, known + _SCORED_ROWS)
        run.train(seen.listen)
        return {name: _scores(run, name, seen, known).model_dump() for name in clients}


class _ClientViews:
    """What each client has of the first training rows.

    `features` [rows, features] are its own, before training. `estimates` [2, rows, epochs, width]
    are what the replies said of the rows' gradients, and what noise in their place would say.
    """

    def __init__(self, run: OpenRun, clients: Sequence[str], rows: int) -> None:
        self.features: dict[str, Tensor] = {}
        self.estimates: dict[str, Tensor] = {}
        self._clients = clients
        self._run = run
        self._rows = rows
        self._random = torch.Generator().manual_seed(0)

    def listen(self, client: str, request: Message, answer: Message) -> None:
        if client not in self._clients:
            return
        if request.kind in (FILL, HOLDOUT) and client not in self.features:
            self.features[client] = self._own_features(client)
        elif request.kind == STEP:
            self._add_reply(client, request, answer)

    @torch.no_grad()
    def _own_features(self, client: str) -> Tensor:
        training = self._run.client_side(client).training
        rows, encoder = training.features[: self._rows], training.encoder
        return (encoder.features(rows) if isinstance(encoder, DeepEncoder) else rows).cpu()

    def _add_reply(self, client: str, request: Message, answer: Message) -> None:
        terms, offer = self._run.spec.terms, self._run.spec.offers[client]
        schedule, step = terms.plan.schedule, request.step
        if client not in self.estimates:
            epochs = min(schedule.uses(schedule.steps), _EARLY_EPOCHS + 1)
            shape = 2, min(self._rows, schedule.rows), epochs, offer.width
            self.estimates[client] = torch.zeros(shape)
        batch, reply = torch.from_numpy(schedule.batch(step)), answer.tensors["reply"]
        kept = int((batch < self._rows).sum())  # they lead the sorted batch
        method = terms.method_for(client, offer)
        upload = leading_rows(Upload(**request.tensors), max(kept, 1))
        epoch = min(step // schedule.batches, _EARLY_EPOCHS)
        fake = torch.randn(reply.shape, generator=self._random)
        for estimates, values in zip(self.estimates[client], (reply, fake), strict=True):
            estimate = gradient_estimates(method, step, upload, values)
            estimates[batch[:kept], epoch] += estimate[:kept]


def _scores(run: OpenRun, client: str, seen: _ClientViews, known: int) -> LabelScores:
    """Rows are in the order of a seeded hash, so the first ones are a random sample."""
    training, task, counts = run.client_side(client).training, run.spec.task, run.spec.terms.counts
    rows = min(known + _SCORED_ROWS, counts.train)
    held_out = range(counts.train, min(counts.total, counts.train + _SCORED_ROWS))
    labels = task.targets(torch.from_numpy(run.aligned.labels[[*range(rows), *held_out]]))
    features = training.features[[*range(rows), *held_out]]
    embeddings = apply_in_chunks(training.encoder, features).cpu()

    def best(*views: Tensor, unseen: bool = False) -> float | None:
        draws = []
        for draw in range(_DRAWS):
            order = torch.randperm(rows, generator=torch.Generator().manual_seed(draw))
            scored = torch.arange(rows, len(labels)) if unseen else order[known:]
            draws.append(_attempts(views, labels, task, order[:known], scored))
        means = [fmean(scores) for scores in zip(*filter(None, draws), strict=True)]
        return max(means, default=None)

    real = fake = None
    if client in seen.estimates:
        real, fake = seen.estimates[client]
    return LabelScores(
        guess=best(torch.zeros(rows, 1)),
        features=best(seen.features[client]),
        sign=None if real is None else best(*_signs(real)),
        size=None if real is None else best(*_sizes(real)),
        noise=None if fake is None else best(*_signs(fake), *_sizes(fake)),
        encoder=best(embeddings),
        encoder_unseen=best(embeddings, unseen=True),
    )


def _signs(estimates: Tensor) -> list[Tensor]:
    """Each view is [rows, n]: over all epochs, on average, and in the first."""
    directions = functional.normalize(estimates, dim=2, eps=1e-30)
    return [directions.flatten(1), directions.mean(1), directions[:, 0]]


def _sizes(estimates: Tensor) -> list[Tensor]:
    sizes = estimates.norm(dim=2)
    logs = sizes.clamp(min=1e-6 * float(sizes.max()) or 1.0).log()
    return [logs, logs.mean(1, keepdim=True), logs[:, :1]]


def _attempts(
    views: Sequence[Tensor], labels: Tensor, task: Task, known: Tensor, scored: Tensor
) -> list[float]:
    """The score of each model on each view, or none where these rows leave it undefined."""
    truth = labels[scored]
    if not len(truth) or truth.min() == truth.max():
        return []
    given = labels[known]
    targets = functional.one_hot(given, task.outputs) if task.classes else given[:, None]
    return [
        _score(predicted, truth, task)
        for view in views
        for predicted in ridge_predictions(view[known], targets, view[scored])
    ]


def _score(predicted: Tensor, truth: Tensor, task: Task) -> float:
    if not task.classes:
        return r2_score(predicted, truth[:, None]) or 0.0
    if task.outputs > 2:
        return float(np.mean(predicted.argmax(1).numpy() == truth.numpy()))
    # Rounded, so that a model that has learnt nothing ranks no row above another.
    return metrics.track(predicted.round(decimals=9).numpy(), truth.numpy())["auc"] or 0.0
