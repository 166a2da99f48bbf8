"""How a model's logits explain a label, true or randomised.

A regression has one logit too, on a scale at which the same prior suits it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpzv.models.task import Task

SLOPE = 0.15  # of a regression's label, from 0 to 1, by its logit. A probability's is about that.
_RESIDUAL_VARIANCE = 0.02  # of that label. It is a guess, since no release measures it.


@dataclass(frozen=True)
class Likelihood:
    """`keep` is the chance that a randomised label is the true one, or None for true labels."""

    task: Task
    keep: float | None = None

    @property
    def dispersion(self) -> float:
        """The variance of a row's `residuals`, as a multiple of its `curvature`."""
        if self.task.classes:
            return 1.0
        return (_RESIDUAL_VARIANCE if self.keep is None else 0.25 / self._gap**2) / SLOPE

    def means(self, logits: Tensor) -> Tensor:
        """[rows, outputs] to the same: each class's probability, or a regression's label."""
        # Over a short last dimension, torch's softmax is ten times slower on a CPU.
        return logits.T.softmax(0).T if self.task.classes else 0.5 + SLOPE * logits

    def residuals(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[rows, outputs]: the slope of each randomised label's log-likelihood, up to a factor."""
        means, index = self.means(logits), labels[:, None]
        if not self.task.classes:
            return (index - self._other) / self._gap - means
        return self._trust(means.gather(1, index)) * (
            (index == torch.arange(means.shape[1])).to(means) - means
        )

    def curvature(self, logits: Tensor, contrasts: Tensor) -> Tensor:
        """[rows, scores, scores]: the Fisher information along `contrasts` [outputs, scores]."""
        if not self.task.classes:
            return torch.full((len(logits), 1, 1), SLOPE)
        means = self.means(logits)
        weights = self._gap * means * self._trust(means)
        spokes = contrasts - (means @ contrasts)[:, None]
        return (spokes * weights[:, :, None]).mT @ spokes

    def _trust(self, means: Tensor) -> Tensor:
        """The chance that a label is there on its merits, given its class's probability."""
        return self._gap * means / (self._other + self._gap * means).clamp(min=1e-30)

    @property
    def _other(self) -> float:
        """The chance of each wrong label."""
        return 0.0 if self.keep is None else (1 - self.keep) / max(self.task.outputs - 1, 1)

    @property
    def _gap(self) -> float:
        return 1.0 if self.keep is None else max(self.keep - self._other, 1e-6)
