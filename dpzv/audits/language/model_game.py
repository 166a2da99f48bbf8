"""Canaries among the real rows, guessed from the tuned model alone."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.audits.language.canaries import ABSENT, Canaries
from dpzv.finetuning.job import Job
from dpzv.finetuning.training import Learner


class Dealer:
    """A learner whose batches are of the plan's slots. Slot i holds `rows[i]`, or is ABSENT.

    An empty slot is sampled like any other and adds nothing, so the rate and the divisor are the
    same however the coins fell.
    """

    def __init__(self, learner: Learner, rows: NDArray[np.int64]) -> None:
        self._learner, self._rows = learner, rows
        self.replays = learner.replays

    @property
    def clip(self) -> float | None:
        return self._learner.clip

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        return self._learner.release(step, present(self._rows[list(rows)]))

    def advance(self, step: int, released: Tensor) -> None:
        self._learner.advance(step, released)

    def state(self) -> dict[str, Tensor]:
        return self._learner.state()

    def restored(self, updates: int) -> None:
        self._learner.restored(updates)


def present(rows: NDArray[np.int64]) -> list[int]:
    return [row for row in rows.tolist() if row != ABSENT]


@torch.no_grad()
def leanings(job: Job, canaries: Canaries) -> NDArray[np.float64]:
    """[canaries]: the loss of tails less that of heads."""
    rows = canaries.rows(job)
    losses = torch.cat([losses() for losses in job.subject.passes("train", rows)])
    heads, tails = canaries.sides(rows, losses.double().cpu().numpy())
    return np.asarray(tails - heads)


def calibrated(tuned: NDArray[np.float64], untrained: NDArray[np.float64]) -> NDArray[np.float64]:
    """The tuned model's leanings, less what the untrained model's predict of them.

    The slope is near 1 after a short run, and lower once the model has forgotten its start.
    """
    known = np.isfinite(tuned) & np.isfinite(untrained)
    line = np.stack([untrained, np.ones_like(untrained)], axis=1)
    return np.asarray(tuned - line @ np.linalg.lstsq(line[known], tuned[known])[0])
