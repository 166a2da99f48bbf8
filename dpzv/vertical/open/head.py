"""The private head: DP-SGD on secret Poisson samples of the cache."""

import torch
from torch import Tensor, nn

from dpzv.errors import InputError
from dpzv.models.custom import ModuleSource, build, seeded, weight_scale
from dpzv.models.heads import NetworkHead, row_gradients
from dpzv.models.task import Loss
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.releases import Releases
from dpzv.vertical.open.module_checks import try_head
from dpzv.vertical.open.spec import HEAD, OpenPlan, ServerSpec
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator, trainable
from dpzv.zeroth.sgd import NormalisedSGD

_MOMENTUM = 0.9
_SMOOTHING = 1e-3
_CPU = torch.device("cpu")


def build_head(
    setup: ServerSpec, source: ModuleSource | None, device: torch.device = _CPU
) -> nn.Module:
    """The head at its start, which depends on the public seed alone.

    It is on the CPU. A user's own has been tried on `device`, where it is to train.
    """
    with seeded(setup.terms.plan.schedule.seed):
        if source is None:
            return NetworkHead(setup.head_inputs, setup.task.outputs, setup.head_hidden)
        head, outputs = build(source, setup.head_inputs, setup.task.outputs, "the head")
    if outputs != setup.task.outputs:
        raise InputError(
            f"the head must have {setup.task.outputs} outputs (one for each "
            f"class, or one for a regression), but it has {outputs} outputs"
        )
    if not trainable(head):
        raise InputError("the head has no trainable weights: give it parameters with requires_grad")
    try_head(head, setup, device)
    return head


class HeadTraining:
    """The weights change by released values only, so the log of releases rebuilds them."""

    def __init__(
        self,
        head: nn.Module,
        loss: Loss,
        plan: OpenPlan,
        rate: float,
        zeroth_order: bool,
        releases: Releases,
        random: SecretRandom,
    ) -> None:
        self.step = 0
        self.gradients = row_gradients(head, loss)
        self._loss = loss
        self._plan = plan
        self._releases = releases
        self._random = random
        self._mechanism = GaussianMechanism(plan.head, random)
        self._weights = list(trainable(head).values())
        reach = rate * (1.0 if isinstance(head, NetworkHead) else 3 * weight_scale(head))
        self._descent = NormalisedSGD(self._weights, reach, plan.head_steps, _MOMENTUM)
        directions = Directions(f"head {plan.schedule.seed}".encode())
        self._estimator = DenseEstimator(head, directions, 1, _SMOOTHING) if zeroth_order else None

    def train_until(self, end: int, inputs: Tensor, targets: Tensor) -> None:
        """`inputs` and `targets` start with the training rows."""
        while self.step < end:
            noisy = self._releases.release(HEAD, self.step, lambda: self.noisy_sum(inputs, targets))
            self.advance(noisy)

    def advance(self, noisy: Tensor | None) -> None:
        """Apply the current step's release. A step that a crash lost has none."""
        if noisy is not None:
            noisy = noisy.to(self._weights[0].device)
            gradient = self._estimator.gradient(self.step, noisy) if self._estimator else [noisy]
            self._descent.step(self.step, gradient)
        self.step += 1

    def noisy_sum(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """One release. `NormalisedSGD` rescales it, so it needs no divisor."""
        sample = self._random.padded_sample(self._plan.schedule.rows, self._plan.head_sample_rate)
        rows, mask = (torch.from_numpy(part).to(inputs.device) for part in sample)
        inputs, targets = inputs.index_select(0, rows), targets.index_select(0, rows)
        if self._estimator is None:
            return self._mechanism.outer_sum(self.gradients.by_weights(inputs, targets, mask))
        outputs, differences = self._estimator.probe(self.step, inputs)
        slopes = (differences[:, 0] * self._loss.gradient(outputs, targets)).sum(1)
        return self._mechanism.sum((slopes * mask)[:, None])
