"""Upload noise: a client's own guarantee for its features, against the server."""

import math
from pathlib import Path

import torch
from torch import Tensor

from dpzv.errors import InputError
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.plan import Event, Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.record import Record
from dpzv.transport.messages import EVALUATE, FILL, FINAL, HOLDOUT, PREDICT, STEP
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.spec import EncoderInfo, OpenManifest, OpenTrainingSpec


class UploadPlan(Record):
    epsilon: float
    delta: float
    noise: Noise
    event: Event
    limits: dict[str, int]  # by kind of message


def require_separate_uploads(fitted: bool, method: str | None) -> None:
    if not method_class(method or "dpzv").keeps_rows_apart(fitted):
        raise InputError(
            "upload.epsilon would not be true: one row could move the others' uploads through "
            "fitted preprocessing or backpropagation. State every column's range or categories, "
            'and use model.init = "random" and a method that does not backpropagate.'
        )


def plan_uploads(
    terms: OpenTrainingSpec,
    offer: EncoderInfo,
    epsilon: float,
    delta: float,
    clip: float,
    predictions: int,
) -> UploadPlan:
    """Every upload of a row is one Gaussian release, with no credit for sampling."""
    from dpzv.privacy import accounting, calibration

    require_separate_uploads(offer.fitted, terms.method)  # the server names the method
    schedule = terms.plan.schedule
    limits = {FILL: int(schedule.steps > 0), STEP: schedule.steps, EVALUATE: len(terms.evaluations)}
    limits |= {HOLDOUT: 1, FINAL: 1, PREDICT: predictions}
    training_row = limits[FILL] + schedule.uses(schedule.steps) + limits[FINAL]
    count = max(training_row, limits[EVALUATE] + limits[HOLDOUT]) + predictions
    multiplier = calibration.gaussian_multiplier(count, accounting.gaussian_mu(epsilon, delta))
    event = Event(name="uploads", noise_multiplier=multiplier, count=count)
    return UploadPlan(
        epsilon=accounting.epsilon([event], delta),
        delta=delta,
        noise=Noise(clip=clip, multiplier=multiplier),
        event=event,
        limits=limits,
    )


class UploadNoise:
    """A retry gets the logged upload. One lost in a crash goes as NaN, and counts as nothing."""

    def __init__(
        self,
        plan: UploadPlan,
        manifest: OpenManifest,
        folder: Path,
        insecure_seed: int | None,
        new: bool,
    ) -> None:
        if new:
            Releases.create(folder, manifest.terms.run, plan.limits)
        self.plan = plan
        self.releases = Releases(folder, manifest.terms.run, plan.limits)
        self._evaluations = manifest.terms.evaluations
        self._features = manifest.offer.features
        self._mechanism = GaussianMechanism(plan.noise, SecretRandom(insecure_seed, folder.name))

    def close(self) -> None:
        self.releases.close()

    def step(
        self, step: int, embeddings: Tensor, differences: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The centre and the differences of a row are clipped as one vector."""
        if differences is None:
            return self._release(STEP, step, embeddings), None
        flat, width = differences.flatten(1), embeddings.shape[1]
        # A public factor that gives the differences about the centre's share of the norm.
        factor = math.sqrt(flat.shape[1] * self._features)
        noisy = self._release(STEP, step, torch.cat([embeddings, flat / factor], dim=1))
        return noisy[:, :width], (noisy[:, width:] * factor).reshape(differences.shape)

    def rows(self, kind: str, step: int, embeddings: Tensor) -> Tensor:
        if kind == PREDICT:
            index = self.next_prediction()
        else:
            index = self._evaluations.index(step) if kind == EVALUATE else 0
        return self._release(kind, index, embeddings)

    def next_prediction(self) -> int:
        index = self.releases.next_index(PREDICT)
        if index >= self.plan.limits[PREDICT]:
            raise InputError(
                f"upload.predictions allowed {index} rounds of prediction, and they are spent"
            )
        return index

    def _release(self, kind: str, index: int, rows: Tensor) -> Tensor:
        self.releases.skip_to(kind, index)
        noisy = self.releases.release(kind, index, lambda: self._mechanism.each_row(rows))
        return torch.full(rows.shape, math.nan) if noisy is None else noisy.view(rows.shape)
