"""How a model's logits explain a label, true or randomised.

A regression is fitted as two classes, the ends of its range, with the label as the share of the
upper one (a fractional logit). That suits skewed amounts, and keeps predictions within the range.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dpzv.models.task import Task

_USUAL_SLOPE = 0.15  # of a probability by its logit
_PRIOR_VARIANCE = 0.5
# A regression's labels seldom fill their range, and scatter far less than coin flips do. Both
# figures are guesses, since no release measures them.
_REGRESSION_PRIOR_VARIANCE = 0.06
_REGRESSION_DISPERSION = 0.1


@dataclass(frozen=True)
class Likelihood:
    """`keep` is the chance that a randomised label is the true one, or None for true labels."""

    task: Task
    keep: float | None = None

    @property
    def classes(self) -> int:
        return max(self.task.outputs, 2)

    @property
    def slope(self) -> float:
        """A typical row's `curvature`, for use before any model exists."""
        return min(_USUAL_SLOPE, 1 / self.classes)

    @property
    def dispersion(self) -> float:
        """The variance of a row's residual, as a multiple of its `curvature`."""
        return 1.0 if self.task.classes or self.keep is not None else _REGRESSION_DISPERSION

    def prior(self, features: int) -> Tensor:
        """[features]: each weight's variance, until a release says more. The constant is first."""
        variances = torch.full((features,), _PRIOR_VARIANCE, dtype=torch.float64)
        if not self.task.classes:
            variances[1:] = _REGRESSION_PRIOR_VARIANCE
        return variances

    def means(self, logits: Tensor) -> Tensor:
        """[rows, classes] to the same: each class's probability."""
        # Over a short last dimension, torch's softmax is ten times slower on a CPU.
        return logits.T.softmax(0).T

    def residuals(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[rows, classes]: the slope of each randomised label's log-likelihood."""
        means, index = self.means(logits), labels[:, None]
        return self._trust(means.gather(1, index)) * (
            (index == torch.arange(self.classes)).to(means) - means
        )

    def curvature(self, logits: Tensor, contrasts: Tensor) -> Tensor:
        """[rows, scores, scores]: the Fisher information along `contrasts` [classes, scores]."""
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
        return 0.0 if self.keep is None else (1 - self.keep) / (self.classes - 1)

    @property
    def _gap(self) -> float:
        return 1.0 if self.keep is None else max(self.keep - self._other, 1e-6)
