"""Feature reconstruction: what the server rebuilds from all that a client uploads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpzv.audits.canaries import side_labels
from dpzv.audits.factoring import View, shared_factors
from dpzv.audits.inference import explained, predictions
from dpzv.audits.staging import Stage
from dpzv.audits.watching import StagedRun
from dpzv.config import Config
from dpzv.data import encoding
from dpzv.data.images.dataset import ImageDataset
from dpzv.models.encoders import LinearEncoder
from dpzv.models.task import Task
from dpzv.transport.messages import FILL, FINAL, STEP, Message
from dpzv.vertical.open.client import Client
from dpzv.vertical.open.guarantee import measurements
from dpzv.vertical.open.spec import EncoderInfo
from dpzv.zeroth.directions import units

_NOISY_RANK, _USUAL_RANK, _LARGEST_RANK = 8, 32, 128
_MOST_MEASUREMENTS = 128  # of one upload; more are folded into so many random mixtures
_SQUASH_BOUND = 3.0
_FLATTEST = 0.05  # the least slope of the squash that is undone


@dataclass(frozen=True)
class Rebuilt:
    """One client's rows that the server did not know, [rows, features], and its scores."""

    truth: Tensor
    guess: Tensor
    fields: dict[str, Any]


def rebuild_features(
    stage: Stage, config: Config, task: Task, clients: Sequence[str], known: int
) -> dict[str, Rebuilt]:
    """One real run on the real features. Its labels are made up, so it costs no budget."""
    sides = np.random.default_rng(config.seed).random(1 << 16) < 0.5
    with stage.open(config, side_labels(task, sides)) as run:
        uploads = {name: _Uploads(run, name) for name in clients}

        def watch(client: str, request: Message, _: Message) -> None:
            if client in uploads and request.kind in (FILL, STEP, FINAL):
                uploads[client].add(request)

        run.train(watch)
        return {name: _rebuild(run, name, uploads[name], known) for name in clients}


class _Uploads:
    """As they reach the server, after the client's noise and the codec."""

    def __init__(self, run: StagedRun, client: str) -> None:
        self.views: list[View] = []
        self.embeddings: list[View] = []
        self._run = run
        self._client = client

    def add(self, request: Message) -> None:
        setup, training = self._run.setup, self._run.clients[self._client].training
        assert training is not None
        offer, schedule = setup.offers[self._client], setup.terms.plan.schedule
        whole = request.kind != STEP
        rows = torch.from_numpy(np.arange(schedule.rows) if whole else schedule.batch(request.step))
        centre, differences = request.tensors["embeddings"], request.tensors.get("differences")
        # The config says which encoder a client has. Its weights and directions stay unknown.
        if isinstance(training.encoder, LinearEncoder) and not offer.upload_noise:
            slopes = (1 - (centre / _SQUASH_BOUND).square()).clamp(min=_FLATTEST)
            centre = _SQUASH_BOUND * (centre.sign() * (1 - slopes).sqrt()).atanh()
            if differences is not None and offer.per_unit:
                unit = units(request.step, differences.shape[1], offer.width, centre.device)
                differences = differences / slopes[:, unit]
            elif differences is not None:
                differences = differences / slopes[:, None]
        self.embeddings.append(View(rows, centre.nan_to_num(0, 0, 0)))
        parts = [centre] if differences is None else [centre, differences.flatten(1)]
        values = torch.cat([_unit_sized(part) for part in parts], dim=1)
        if values.shape[1] > _MOST_MEASUREMENTS:
            random = torch.Generator().manual_seed(request.step)
            values = values @ torch.randn(values.shape[1], _MOST_MEASUREMENTS, generator=random)
        self.views.append(View(rows, values))

    def descriptions(self, rows: int, ranks: set[int]) -> Iterator[Tensor]:
        """[rows, n] each: ways to sum up all that is known of a row."""
        total = torch.zeros(rows, self.embeddings[0].values.shape[1])
        for members, values in self.embeddings:
            total[members] += values
        yield total
        yield torch.cat([view.values for view in self.embeddings if len(view.rows) == rows], dim=1)
        if len(self.views) > 1:
            yield from (shared_factors(self.views, rows, rank) for rank in sorted(ranks))


def _unit_sized(values: Tensor) -> Tensor:
    values = values.nan_to_num(0, 0, 0)
    return values / values.square().mean().sqrt().clamp(min=1e-12)


def _rebuild(run: StagedRun, name: str, uploads: _Uploads, known: int) -> Rebuilt:
    terms, offer, client = run.setup.terms, run.setup.offers[name], run.clients[name]
    rows, count = terms.counts.train, measurements(terms, name, offer)
    truth = _truth(client, run.aligned.keys[:rows])
    ranks = _ranks(offer, count, terms.plan.schedule.largest_batch)
    guesses = (
        guess.float()
        for described in uploads.descriptions(rows, ranks)
        for guess in predictions(described[:known], truth[:known], described[known:])
    )
    # The best of several is kept, which can only overstate the leak.
    guess = min(guesses, key=lambda guess: float((guess - truth[known:]).square().sum()))
    fields = {
        "width": offer.width,
        "measurements": count,
        "r2": explained(guess, truth[known:]),
        "columns": _by_column(client, guess, truth[known:]),
    }
    return Rebuilt(truth[known:], guess, fields)


def _ranks(offer: EncoderInfo, measured: int, batch: int) -> set[int]:
    """How many factors to seek: those that stand out, and all of them where that is solvable."""
    solvable = max(min(measured * 2 // 3, batch // 2, _LARGEST_RANK), 1)
    usual = min(offer.features, solvable, _NOISY_RANK if offer.upload_noise else _USUAL_RANK)
    return {usual, offer.features} if offer.features <= solvable else {usual}


def _truth(client: Client, keys: list[str]) -> Tensor:
    """[rows, n]: a table's encoded columns, or the square roots of an image's pixels."""
    assert client.training is not None
    if not isinstance(client.dataset, ImageDataset):
        return client.training.features[: len(keys)].cpu()
    preprocessing = client.training.enrolment.preprocessing
    content = b"".join(client.dataset.contents(preprocessing, client.dataset.locate(keys)))
    pixels = torch.frombuffer(bytearray(content), dtype=torch.uint8).view(len(keys), -1)
    return (pixels / 255).sqrt()


def _by_column(client: Client, guess: Tensor, truth: Tensor) -> dict[str, float | None]:
    assert client.enrolment is not None
    scores, start = {}, 0
    for code in client.enrolment.preprocessing.columns:
        if width := encoding.width(code):
            # A number's value comes first. Its bins would only repeat it.
            block = slice(start, start + (width if code.kind == "category" else 1))
            scores[code.name] = explained(guess[:, block], truth[:, block])
            start += width
    return scores
