"""The models that the server fits on true labels: the refit head, and those that stand in for it.

A fallback model scores rows that some clients lack. Nothing here may ever reach a client.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dpzv import storage
from dpzv.config.schema import Threshold
from dpzv.data.dataset import MAIN, Labels, PartyDataset
from dpzv.data.split import rank
from dpzv.errors import InputError, RunError
from dpzv.models.attribution import Function
from dpzv.models.decisions import USUAL_THRESHOLD, Ranking
from dpzv.models.metrics import Scores, Weights
from dpzv.models.refit import Refit, apply_in_chunks, fit_refit
from dpzv.models.task import Task
from dpzv.runs.directory import PartyFiles
from dpzv.vertical.inputs import require_two_classes
from dpzv.vertical.spec import AlignedRows, ServerSpec

log = logging.getLogger("dpzv.server")

REFIT_ROWS_FILE = "refit-rows.safetensors"
ALONE_FILE = "fallback-alone.safetensors"
_MASKED_FILE = "fallback-masked.safetensors"

# Up to this many clients, each subset has a model of its own. More have too many subsets for that.
_MOST_CLIENTS_APART = 3
_MASKED_ROWS, _MOST_COPIES = 100_000, 16


@dataclass(frozen=True)
class Sample:
    """Labelled rows. Those without weight are not among them."""

    inputs: Tensor  # [rows, inputs]
    labels: Tensor  # [rows]: class indices, or values in the label's units
    weights: Tensor  # [rows], float64

    @classmethod
    def of(cls, inputs: Tensor, labels: np.ndarray, weights: Weights) -> Self:
        parts = inputs, torch.from_numpy(labels), torch.ones(len(labels), dtype=torch.float64)
        if weights is None:
            return cls(*parts)
        kept = torch.from_numpy(weights > 0)
        return cls(inputs[kept.to(inputs.device)], parts[1][kept], torch.from_numpy(weights)[kept])

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def truth(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the weights, as metrics take them."""
        return self.labels.numpy(), self.weights.numpy()

    def scores(self, model: Function, task: Task) -> Scores:
        return task.scores(apply_in_chunks(model, self.inputs)).cpu().numpy()

    def mean(self, task: Task) -> Scores:
        """[outputs]: each class's share of the weight, or the mean value."""
        labels, weights = self.truth
        sums = np.bincount(labels, weights, task.outputs) if task.classes else [labels @ weights]
        return np.asarray(sums / weights.sum(), np.float64)


@dataclass(frozen=True)
class RefitRows:
    """All that fallback models and thresholds are fitted on. No test row is among them."""

    train: Sample
    validation: Sample
    unmatched: Sample  # training rows that some client lacks, with the server's own inputs alone

    @property
    def server_alone(self) -> Sample:
        """All the server's training rows."""
        matched, others = self.train, self.unmatched
        own = matched.inputs[:, : others.inputs.shape[1]]
        return Sample(
            torch.cat([own, others.inputs.to(own.device)]),
            torch.cat([matched.labels, others.labels]),
            torch.cat([matched.weights, others.weights]),
        )

    def write(self, files: PartyFiles) -> None:
        tensors = {
            f"{part}.{name}": tensor
            for part, sample in vars(self).items()
            for name, tensor in vars(sample).items()
        }
        files.write_tensors(REFIT_ROWS_FILE, tensors)

    @classmethod
    def read(cls, files: PartyFiles) -> Self:
        tensors = files.read_tensors(REFIT_ROWS_FILE)[0]
        return cls(
            *(
                Sample(*(tensors[f"{part.name}.{field.name}"] for field in fields(Sample)))
                for part in fields(cls)
            )
        )


@dataclass(frozen=True)
class Model:
    """`outputs` takes all the heads' inputs, and reads none of an absent client's."""

    outputs: Function
    reference: Tensor  # [inputs]: the average training row
    threshold: float | None = None  # None: the likeliest class is predicted


def aligned_weights(dataset: PartyDataset, labels: Labels, rows: AlignedRows) -> Weights:
    return None if labels.weights is None else labels.weights[dataset.locate(rows.keys)]


def split_samples(rows: AlignedRows, inputs: Tensor, weights: Weights) -> list[Sample]:
    """The training, validation and test rows."""
    counts = rows.alignment.counts
    ends = 0, counts.train, counts.train + counts.validation, counts.total
    return [
        Sample.of(inputs[part], rows.labels[part], None if weights is None else weights[part])
        for part in itertools.starmap(slice, itertools.pairwise(ends))
    ]


def unmatched_rows(
    dataset: PartyDataset, labels: Labels, rows: AlignedRows, most: int | None
) -> Sample:
    """The server's labelled rows that no split holds, as far as it could have trained on them.

    That leaves out a test file's rows, those that are later than the training rows of a split by
    date, and any that would take the run beyond `most` rows.
    """
    counts, width = rows.alignment.counts, rows.features.shape[1]
    if counts.total in (len(dataset.keys), most):
        return Sample.of(torch.zeros(0, width), labels.values[:0], None)
    common = dataset.locate(rows.keys)
    usable = labels.present & np.array([key.startswith(MAIN) for key in dataset.keys])
    usable[common] = False
    if labels.times is not None:
        held_out = [row for row in common[counts.train :] if dataset.keys[row].startswith(MAIN)]
        usable &= labels.times < labels.times[held_out].min(initial=np.inf)
    # A file's order may follow its labels, so a cap must not take the first rows.
    order = sorted(np.flatnonzero(usable).tolist(), key=lambda row: rank(dataset.keys[row], 0))
    found = np.array(order[: None if most is None else max(most - counts.total, 0)], np.int64)
    if len(found) and width:
        features = torch.from_numpy(dataset.encode(rows.alignment.preprocessing, found))
    else:
        features = torch.zeros(len(found), width)
    weights = None if labels.weights is None else labels.weights[found]
    return Sample.of(features, labels.values[found], weights)


def fit(sample: Sample, spec: ServerSpec, seed: int, copies: int = 1) -> Refit:
    task, device = spec.task, sample.inputs.device
    targets, weights = task.targets(sample.labels).to(device), sample.weights.to(device)
    return fit_refit(sample.inputs, targets, task, 0, seed, weights, copies, spec.own_features > 0)[
        0
    ]


def write_refit(files: PartyFiles, name: str, refit: Refit) -> None:
    files.write_tensors(name, refit.state_dict(), {"layout": refit.layout})


def read_refit(files: PartyFiles, name: str) -> Refit:
    state, stored = files.read_tensors(name)
    return Refit.restore(stored["layout"], state)


def forget_fallbacks(files: PartyFiles) -> None:
    """They belong to the rows and the refit head that are about to be replaced."""
    for path in files.path.glob("fallback-*.safetensors"):
        with storage.writing(path):
            path.unlink()


def choose_threshold(rule: Threshold, scores: Scores, validation: Sample) -> float:
    """`scores` are those of the validation rows. Unless they hold both classes, it is 0.5."""
    if rule.probability is not None:
        return rule.probability
    ranking = Ranking.of(scores[:, 1], *validation.truth)
    if ranking is None:
        return USUAL_THRESHOLD
    if rule.recall is not None:
        return ranking.for_recall(rule.recall)
    assert rule.precision is not None
    return ranking.for_precision(rule.precision)


def client_inputs(spec: ServerSpec) -> dict[str, Tensor]:
    """The positions of each client's numbers among the heads' inputs."""
    own, silent = torch.zeros(1, spec.own_features), blank_uploads(spec, 1)
    usual = spec.head_inputs(own, silent)
    return {
        name: (spec.head_inputs(own, silent | {name: upload + 1}) != usual)[0].nonzero()[:, 0]
        for name, upload in silent.items()
    }


def blank_uploads(spec: ServerSpec, rows: int) -> dict[str, Tensor]:
    return {
        name: torch.zeros(rows, spec.terms.disclosure(name, offer)["width"])
        for name, offer in spec.offers.items()
    }


class RefitModels:
    """A finished run's refit head, and a model for any subset of absent clients.

    A fallback model is fitted when it is first needed, and is then kept in the server's folder.
    `load_rows` is called only if a model must be fitted or a threshold chosen.
    """

    def __init__(
        self,
        files: PartyFiles,
        spec: ServerSpec,
        joint: Refit,
        load_rows: Callable[[], RefitRows],
        rule: Threshold | None,
        seed: int,
    ) -> None:
        require_two_classes(rule, spec.task)
        self._files, self._spec, self._joint, self._load_rows = files, spec, joint, load_rows
        self._rule, self._seed = rule, seed
        self._columns = client_inputs(spec)
        self._models: dict[frozenset[str], Model] = {}
        self._fitted: dict[str, Refit] = {}

    def without(self, absent: Iterable[str]) -> Model:
        if (key := frozenset(absent)) not in self._models:
            outputs, reference = self._function(key)
            self._models[key] = Model(outputs, reference, self._threshold(outputs))
        return self._models[key]

    def prepare(self) -> None:
        """Fit all that any subset needs, so that `without` fits nothing from here on."""
        names = list(self._columns)
        if len(names) <= _MOST_CLIENTS_APART:
            sizes = range(len(names) + 1)
        else:
            sizes = range(2)  # one model serves the subsets in between
            self.without(names)
        for size in sizes:
            for absent in itertools.combinations(names, size):
                self.without(absent)

    @cached_property
    def _rows(self) -> RefitRows:
        return self._load_rows()

    def _threshold(self, outputs: Function) -> float | None:
        rule, task = self._rule, self._spec.task
        if rule is None:
            return None
        if rule.probability is not None:  # it needs no rows, which a run may not have stored
            return rule.probability
        validation = self._rows.validation
        return choose_threshold(rule, validation.scores(outputs, task), validation)

    def _function(self, absent: frozenset[str]) -> tuple[Function, Tensor]:
        reference, own = self._joint.mean, self._spec.own_features
        if not absent:
            return self._joint, reference
        if len(absent) == len(self._columns):
            if not own:
                usual = self._usual_outputs()
                return lambda inputs: usual.expand(len(inputs), -1), reference
            alone = self._fit_once(ALONE_FILE, lambda: self._fit(self._rows.server_alone))
            return alone, torch.cat([alone.mean, reference[own:]])
        present = torch.tensor([[name not in absent for name in self._columns]])
        if len(self._columns) > _MOST_CLIENTS_APART:
            masked = self._fit_once(_MASKED_FILE, self._fit_masked)
            return lambda inputs: masked(self._masked(inputs, present)), reference
        kept = self._kept(present)[0].nonzero()[:, 0]

        def fit_apart() -> Refit:
            train = self._rows.train
            return self._fit(Sample(train.inputs[:, kept], train.labels, train.weights))

        name = f"fallback-without.{'.'.join(sorted(absent))}.safetensors"
        apart = self._fit_once(name, fit_apart)
        return lambda inputs: apart(inputs[:, kept]), reference

    def _usual_outputs(self) -> Tensor:
        """[1, outputs]: the best guess for a row of which nothing is known."""
        task = self._spec.task
        mean = torch.from_numpy(self._rows.server_alone.mean(task))[None]
        if not task.classes:
            return task.targets(mean)
        tilt = torch.tensor(task.class_weights or 1.0)
        return (mean * tilt).clamp(min=1e-12).log().float()

    def _kept(self, present: Tensor) -> Tensor:
        """[rows, clients] to [rows, inputs]: whether each input is known."""
        kept = present.new_ones(len(present), len(self._joint.mean))
        for place, columns in enumerate(self._columns.values()):
            kept[:, columns] = present[:, place, None]
        return kept

    def _masked(self, inputs: Tensor, present: Tensor) -> Tensor:
        """An absent client's inputs take their means, and one more input says that it is absent."""
        known = torch.where(self._kept(present), inputs, self._joint.mean)
        return torch.cat([known, present.float().expand(len(inputs), -1)], dim=1)

    def _fit_masked(self) -> Refit:
        """On copies of the training rows, each with other clients absent, in any number."""
        train, random = self._rows.train, torch.Generator().manual_seed(self._seed)
        copies = min(max(_MASKED_ROWS // len(train), 1), _MOST_COPIES)
        inputs, labels, weights = (t.repeat_interleave(copies, 0) for t in vars(train).values())
        clients = len(self._columns)
        absent = torch.randint(1, clients, (len(inputs), 1), generator=random)
        present = torch.rand(len(inputs), clients, generator=random).argsort(1) >= absent
        return self._fit(Sample(self._masked(inputs, present), labels, weights), copies)

    def _fit(self, sample: Sample, copies: int = 1) -> Refit:
        return fit(sample, self._spec, self._seed, copies)

    def _fit_once(self, name: str, make: Callable[[], Refit]) -> Refit:
        if name not in self._fitted:
            stored = (self._files.path / name).exists()
            self._fitted[name] = read_refit(self._files, name) if stored else self._keep(name, make)
        return self._fitted[name]

    def _keep(self, name: str, make: Callable[[], Refit]) -> Refit:
        started, refit = time.monotonic(), make()
        log.info("fitted the fallback model %s in %.1f s", name, time.monotonic() - started)
        try:
            write_refit(self._files, name, refit)
        except (InputError, RunError) as error:  # scoring needs no more than to read the folder
            log.warning("%s. The fallback model will be fitted again next time.", error)
        return refit
