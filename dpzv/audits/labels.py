"""Label leakage: what a client that follows the protocol can infer, given a few known labels."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dpzv.audits.inference import explained, predictions
from dpzv.audits.shares import echo
from dpzv.audits.staging import Stage
from dpzv.audits.watching import StagedRun
from dpzv.config import Config
from dpzv.models import metrics
from dpzv.models.deep import DeepEncoder
from dpzv.models.refit import apply_in_chunks
from dpzv.models.task import Task
from dpzv.transport.messages import FILL, HOLDOUT, STEP, Message

_SCORED_ROWS = 2000
_DRAWS = 3  # of the known rows
_EARLY_EPOCHS = 20  # kept one by one; later replies count in the mean only


def metric_of(task: Task) -> str:
    return metrics.headline(task.outputs) if task.classes else "r2"


def known_count(asked: int, rows: int) -> int:
    """Most rows must stay unknown."""
    return max(min(asked, rows // 4), 2)


def measure_labels(
    stage: Stage, config: Config, clients: Sequence[str], known: int
) -> dict[str, Any]:
    """One real run on the real labels, and each of `clients`' scores in it."""
    with stage.open(config) as run:
        inbox = _Inbox(run, clients, known + _SCORED_ROWS)
        run.train(inbox.watch)
        return {name: _scores(run, name, inbox, known) for name in clients}


class _Inbox:
    """What each client has of the first training rows.

    `features` [rows, features] are its own, before training. `echoes` [2, rows, epochs, width]
    are what the replies said of the rows' gradients, and what noise in their place would say.
    """

    def __init__(self, run: StagedRun, clients: Sequence[str], rows: int) -> None:
        self.features: dict[str, Tensor] = {}
        self.echoes: dict[str, Tensor] = {}
        self._clients = clients
        self._run = run
        self._rows = rows
        self._random = torch.Generator().manual_seed(0)

    def watch(self, client: str, request: Message, answer: Message) -> None:
        if client not in self._clients:
            return
        if request.kind in (FILL, HOLDOUT) and client not in self.features:
            self.features[client] = self._own_features(client)
        elif request.kind == STEP:
            self._listen(client, request, answer)

    @torch.no_grad()
    def _own_features(self, client: str) -> Tensor:
        training = self._run.clients[client].training
        assert training is not None
        rows, encoder = training.features[: self._rows], training.encoder
        return (encoder.features(rows) if isinstance(encoder, DeepEncoder) else rows).cpu()

    def _listen(self, client: str, request: Message, answer: Message) -> None:
        terms, offer = self._run.setup.terms, self._run.setup.offers[client]
        schedule, step = terms.plan.schedule, request.step
        if client not in self.echoes:
            epochs = min(schedule.uses(schedule.steps), _EARLY_EPOCHS + 1)
            shape = 2, min(self._rows, schedule.rows), epochs, offer.width
            self.echoes[client] = torch.zeros(shape)
        batch, reply = torch.from_numpy(schedule.batch(step)), answer.tensors["reply"]
        kept = int((batch < self._rows).sum())  # they lead the sorted batch
        method, differences = terms.method_for(client, offer), request.tensors.get("differences")
        epoch = min(step // schedule.batches, _EARLY_EPOCHS)
        fake = torch.randn(reply.shape, generator=self._random)
        for echoes, values in zip(self.echoes[client], (reply, fake), strict=True):
            heard = echo(method, step, len(batch), differences, values)
            echoes[batch[:kept], epoch] += heard[:kept]


def _scores(run: StagedRun, client: str, inbox: _Inbox, known: int) -> dict[str, float | None]:
    """Rows are in the order of a seeded hash, so the first ones are a random sample."""
    training, task, counts = run.clients[client].training, run.setup.task, run.setup.terms.counts
    assert training is not None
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

    scores = {
        "guess": best(torch.zeros(rows, 1)),
        "features": best(inbox.features[client]),
        "sign": None,
        "size": None,
        "noise": None,
        "encoder": best(embeddings),
        "encoder_unseen": best(embeddings, unseen=True),
    }
    if (echoes := inbox.echoes.get(client)) is None:
        return scores
    real, fake = echoes
    return scores | {
        "sign": best(*_signs(real)),
        "size": best(*_sizes(real)),
        "noise": best(*_signs(fake), *_sizes(fake)),
    }


def _signs(echoes: Tensor) -> list[Tensor]:
    """Each view is [rows, n]: over all epochs, on average, and in the first."""
    directions = functional.normalize(echoes, dim=2, eps=1e-30)
    return [directions.flatten(1), directions.mean(1), directions[:, 0]]


def _sizes(echoes: Tensor) -> list[Tensor]:
    sizes = echoes.norm(dim=2)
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
        for predicted in predictions(view[known], targets, view[scored])
    ]


def _score(predicted: Tensor, truth: Tensor, task: Task) -> float:
    if not task.classes:
        return explained(predicted, truth[:, None]) or 0.0
    if task.outputs > 2:
        return float(np.mean(predicted.argmax(1).numpy() == truth.numpy()))
    # Rounded, so that a model that has learnt nothing ranks no row above another.
    return metrics.track(predicted.round(decimals=9).numpy(), truth.numpy())["auc"] or 0.0
