"""Feature reconstruction: what the server rebuilds from all that a client uploads."""

import base64
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpzv.audits.least_squares import View, factorise, r2_score, ridge_predictions
from dpzv.audits.options import Options
from dpzv.audits.pool import AttackPool, Found
from dpzv.audits.runner import AuditRunner, OpenRun, known_count, sample_of, varied
from dpzv.config import Config
from dpzv.data import encoding, partition
from dpzv.data.catalogue import DATASETS, Images
from dpzv.data.images.dataset import ImageDataset
from dpzv.errors import InputError
from dpzv.models.encoders import LinearEncoder
from dpzv.runs.audit_results import FeatureLeakage, FeatureRun, Picture, Reconstruction
from dpzv.transport.messages import FILL, FINAL, STEP, Message
from dpzv.vertical.client import Client
from dpzv.vertical.open.spec import EncoderInfo, OpenServerSpec
from dpzv.vertical.open.upload_noise import require_separate_uploads
from dpzv.zeroth.directions import units

_NOISY_RANK, _USUAL_RANK, _LARGEST_RANK = 8, 32, 128
_MOST_MEASUREMENTS = 128  # of one upload; more are folded into so many random mixtures
_SQUASH_BOUND = 3.0
_FLATTEST = 0.05  # the least slope of the squash that is undone

_DIRECTIONS = (1, 8)
_WIDTH_FACTOR = 4
_UPLOAD_EPSILON = 8.0
_FEWEST_BATCHES = 8  # a sample is cut into more only to keep the config's batch size
_SMALLEST_BATCH = 32
_HEAD_STEPS = 20  # it has only made-up labels to learn

_SHOWN = 10
_LARGEST_SIDE = 64
_UNSEEN = 128  # the grey of a piece whose client was not audited


def feature_leakage(
    pool: AttackPool,
    config: Config,
    spec: OpenServerSpec,
    clients: Sequence[str],
    options: Options,
) -> Callable[[], FeatureLeakage]:
    """Submit runs on a sample of rows, for several K and widths, with and without upload noise.

    Call what it returns to have them made.
    """
    rows = min(options.feature_rows, spec.terms.counts.train)
    base, batch = sampled(config, spec, rows)
    known = known_count(options.known_rows, rows)
    noises, notes = _upload_epsilons(config, spec, options)

    def submit(noise: float, width: int | None, directions: int | None) -> Callable[[], Found]:
        changes: dict[str, Any] = {"upload.epsilon": noise, "train.directions": directions}
        if directions != spec.terms.directions:
            changes |= {"privacy.clip": None, "train.backbone_directions": None}
        if width is not None:
            changes["model.embedding_dim"] = width
            changes |= {f"clients.{name}.embedding_dim": None for name in config.clients}
        run: Found = {
            "directions": directions,
            "width": width,
            "upload_epsilon": noise if math.isfinite(noise) else None,
            "as_configured": (noise, width) == (config.upload.epsilon, None)
            and directions in (None, spec.terms.directions),
        }
        try:
            changed = varied(base, changes)
        except InputError as error:
            run["skipped"] = str(error)
            return lambda: run
        rebuilt = pool.submit(rebuild_features, changed, clients, known, charged=False)
        return lambda: run | rebuilt()

    grid = itertools.product(noises, _widths(spec, options), _directions(spec, options))
    pending = list(itertools.starmap(submit, grid))

    def measure() -> FeatureLeakage:
        runs, originals = [], None
        for number, result in enumerate(pending, 1):
            pool.runner.announce(f"features, run {number} of {len(pending)}")
            run = result()
            originals = run.pop("originals", originals)
            runs.append(FeatureRun(**run))
        return FeatureLeakage(
            rows=rows, batch_size=batch, known=known, notes=notes, originals=originals, runs=runs
        )

    return measure


def sampled(config: Config, spec: OpenServerSpec, rows: int) -> tuple[Config, int]:
    """The config on `rows` training rows with as many epochs, and its batch size."""
    counts, schedule = spec.terms.counts, spec.terms.plan.schedule
    batches = math.ceil(rows / max(schedule.largest_batch, _SMALLEST_BATCH))
    batches = min(schedule.batches, max(batches, _FEWEST_BATCHES))
    # A sample may come out a row or two larger, which must not add a batch.
    size = math.ceil((rows + 2 * (rows < counts.train)) / batches)
    changes = {
        "method": spec.terms.method,
        "train.batch_size": size,
        "train.steps": math.ceil(schedule.steps * batches / schedule.batches) or None,
        "train.evaluations": 0,
        "head.steps": _HEAD_STEPS,
    }
    return varied(config, changes | sample_of(counts, rows)), math.ceil(rows / batches)


def _directions(spec: OpenServerSpec, options: Options) -> Sequence[int | None]:
    """None, where the method uploads no differences."""
    terms, (name, offer) = spec.terms, next(iter(spec.offers.items()))
    if not terms.plan.schedule.steps or terms.method_for(name, offer).differences_shape(1) is None:
        return [None]
    return sorted(options.directions or {*_DIRECTIONS, terms.directions})


def _widths(spec: OpenServerSpec, options: Options) -> Sequence[int | None]:
    """None stands for the config's own widths."""
    own = {offer.width for offer in spec.offers.values()}
    if options.widths:
        return [None if own == {width} else width for width in sorted(options.widths)]
    if max(own) >= 2 * _WIDTH_FACTOR:
        return [max(own) // _WIDTH_FACTOR, None]
    return [None, max(own) * _WIDTH_FACTOR]


def _upload_epsilons(
    config: Config, spec: OpenServerSpec, options: Options
) -> tuple[list[float], list[str]]:
    """With inf for no noise, and why there is no other if there is none."""
    own = config.upload.epsilon
    asked = options.upload_epsilons or [own if math.isfinite(own) else _UPLOAD_EPSILON]
    try:
        require_separate_uploads(any(o.fitted for o in spec.offers.values()), spec.terms.method)
    except InputError as error:
        return [math.inf], [f"Upload noise was not tried, because here {error}"]
    return sorted({math.inf, *asked}, reverse=True), []


@dataclass(frozen=True)
class _Rebuilt:
    """One client's rows that the server did not know, [rows, features], and its scores."""

    truth: Tensor
    guess: Tensor
    scores: Reconstruction


def rebuild_features(
    runner: AuditRunner, config: Config, clients: Sequence[str], known: int
) -> Found:
    """The measured fields of a `FeatureRun`, and the `originals` of its picture."""
    try:
        with watch_uploads(runner, config, clients) as (run, uploads):
            rebuilt = {name: _rebuild(run, name, uploads[name], known) for name in clients}
    except InputError as error:  # such as a user's encoder with a width of its own
        return {"skipped": str(error)}
    originals = assemble_picture(config, {name: one.truth for name, one in rebuilt.items()})
    picture = assemble_picture(config, {name: one.guess for name, one in rebuilt.items()})
    return {
        "skipped": None,
        "originals": originals and originals.model_dump(),
        "picture": picture and picture.model_dump(),
        "clients": {name: one.scores.model_dump() for name, one in rebuilt.items()},
    }


@contextmanager
def watch_uploads(
    runner: AuditRunner, config: Config, clients: Sequence[str]
) -> Iterator[tuple[OpenRun, dict[str, "Uploads"]]]:
    """One whole run on the real features. Its labels are made up, so it costs no budget."""
    sides = np.random.default_rng(config.seed).random(1 << 16) < 0.5
    with runner.open(config, sides) as run:
        uploads = {name: Uploads(run, name) for name in clients}

        def listen(client: str, request: Message, _: Message) -> None:
            if client in uploads and request.kind in (FILL, STEP, FINAL):
                uploads[client].add(request)

        run.train(listen)
        yield run, uploads


class Uploads:
    """As they reach the server, after the client's noise and the codec."""

    def __init__(self, run: OpenRun, client: str) -> None:
        self.views: list[View] = []
        self.embeddings: list[View] = []
        self._run = run
        self._client = client

    def add(self, request: Message) -> None:
        spec, training = self._run.spec, self._run.client_side(self._client).training
        offer, schedule = spec.offers[self._client], spec.terms.plan.schedule
        whole = request.kind != STEP
        rows = torch.from_numpy(np.arange(schedule.rows) if whole else schedule.batch(request.step))
        centre, differences = request.tensors["embeddings"], request.tensors.get("differences")
        # The config says which encoder a client has. Its weights and directions stay unknown.
        if isinstance(training.encoder, LinearEncoder) and not offer.upload_noise:
            slopes = (1 - (centre / _SQUASH_BOUND).square()).clamp(min=_FLATTEST)
            centre = _SQUASH_BOUND * (centre.sign() * (1 - slopes).sqrt()).atanh()
            shape = training.method.link.shape  # shared shifts come from before the squash
            if differences is not None and shape == "unit":
                unit = units(request.step, differences.shape[1], offer.width, centre.device)
                differences = differences / slopes[:, unit]
            elif differences is not None and differences.ndim == 3:
                differences = differences / slopes[:, None]
        self.embeddings.append(View(rows, centre.nan_to_num(0, 0, 0)))
        parts = [centre] if differences is None else [centre, differences.flatten(1)]
        values = torch.cat([_unit_sized(part) for part in parts], dim=1)
        if values.shape[1] > _MOST_MEASUREMENTS:
            random = torch.Generator().manual_seed(request.step)
            values = values @ torch.randn(values.shape[1], _MOST_MEASUREMENTS, generator=random)
        self.views.append(View(rows, values))

    def descriptions(self) -> Iterator[Tensor]:
        """[training rows, n] each: ways to sum up all that is known of a row."""
        terms, offer = self._run.spec.terms, self._run.spec.offers[self._client]
        rows, measured = terms.counts.train, terms.measurements(self._client, offer)
        ranks = _ranks(offer, measured, terms.plan.schedule.largest_batch)
        total = torch.zeros(rows, self.embeddings[0].values.shape[1])
        for members, values in self.embeddings:
            total[members] += values
        yield total
        yield torch.cat([view.values for view in self.embeddings if len(view.rows) == rows], dim=1)
        if len(self.views) > 1:
            yield from (factorise(self.views, rows, rank) for rank in sorted(ranks))


def _unit_sized(values: Tensor) -> Tensor:
    values = values.nan_to_num(0, 0, 0)
    return values / values.square().mean().sqrt().clamp(min=1e-12)


def _rebuild(run: OpenRun, name: str, uploads: Uploads, known: int) -> _Rebuilt:
    terms, offer, client = run.spec.terms, run.spec.offers[name], run.clients[name]
    rows, count = terms.counts.train, terms.measurements(name, offer)
    truth = true_features(client, run.aligned.keys[:rows], run.client_side(name).training.features)
    guesses = (
        guess.float()
        for described in uploads.descriptions()
        for guess in ridge_predictions(described[:known], truth[:known], described[known:])
    )
    # The best of several is kept, which can only overstate the leak.
    guess = min(guesses, key=lambda guess: float((guess - truth[known:]).square().sum()))
    scores = Reconstruction(
        width=offer.width,
        measurements=count,
        r2=r2_score(guess, truth[known:]),
        columns={
            column: r2_score(guess[:, block], truth[known:, block])
            for column, block in column_blocks(client).items()
        },
    )
    return _Rebuilt(truth[known:], guess, scores)


def _ranks(offer: EncoderInfo, measured: int, batch: int) -> set[int]:
    """How many factors to seek: those that stand out, and all of them where that is solvable."""
    solvable = max(min(measured * 2 // 3, batch // 2, _LARGEST_RANK), 1)
    usual = min(offer.features, solvable, _NOISY_RANK if offer.upload_noise else _USUAL_RANK)
    return {usual, offer.features} if offer.features <= solvable else {usual}


def true_features(client: Client, keys: list[str], encoded: Tensor) -> Tensor:
    """[keys, n]: the first rows of `encoded`, or for an image the square roots of its pixels."""
    assert client.manifest is not None
    if not isinstance(client.dataset, ImageDataset):
        return encoded[: len(keys)].cpu()
    rows = client.dataset.locate(keys)
    content = b"".join(client.dataset.contents(client.manifest.preprocessing, rows))
    pixels = torch.frombuffer(bytearray(content), dtype=torch.uint8).view(len(keys), -1)
    return (pixels / 255).sqrt()


def column_blocks(client: Client) -> dict[str, slice]:
    """Where each column of a table stands among its encoded features."""
    assert client.manifest is not None
    blocks, start, preprocessing = {}, 0, client.manifest.preprocessing
    if preprocessing.backbone or preprocessing.projection:  # its features are not its columns'
        return {}
    for code in preprocessing.columns:
        if width := encoding.width(code):
            # A number's value comes first. Its bins would only repeat it.
            blocks[code.name] = slice(start, start + (width if code.kind == "category" else 1))
            start += width
    return blocks


def assemble_picture(config: Config, roots: Mapping[str, Tensor]) -> Picture | None:
    """Join the clients' pieces of a few images.

    `roots` are, by client, the square roots of its pixels [rows, channels × pixels].
    """
    dataset = DATASETS.get(config.data.dataset or "")
    if not isinstance(dataset, Images) or config.has_backbone:
        return None
    side, names = config.data.side or dataset.side, config.client_names
    canvas = None
    for name, values in roots.items():
        places = _places(side, names.index(name), len(names), config.data.cut == "patches")
        pixels = (values[:_SHOWN].clamp(0, 1).square() * 255).round().numpy()
        pixels = pixels.reshape(len(pixels), -1, len(places))
        if canvas is None:
            canvas = np.full((len(pixels), side * side, pixels.shape[1]), _UNSEEN, np.uint8)
        canvas[:, places] = pixels.transpose(0, 2, 1)
    assert canvas is not None
    stride = -(-side // _LARGEST_SIDE)
    shown = canvas.reshape(len(canvas), side, side, -1)[:, ::stride, ::stride]
    return Picture(shape=list(shown.shape), pixels=base64.b64encode(shown.tobytes()).decode())


def _places(side: int, index: int, clients: int, patches: bool) -> list[int]:
    if not patches:
        return list(partition.strip(side, index, clients))
    box = partition.box(side, index, clients, patches)
    return [y * side + x for y in range(box.top, box.bottom) for x in range(box.left, box.right)]
