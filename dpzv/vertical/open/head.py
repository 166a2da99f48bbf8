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
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.module_checks import try_head
from dpzv.vertical.open.plan import OpenPlan
from dpzv.vertical.open.spec import OpenServerSpec
from dpzv.vertical.spec import HEAD
from dpzv.zeroth.estimators import trainable
from dpzv.zeroth.sgd import NormalisedSGD

_MOMENTUM = 0.9
# The shares of the head's steps taken before the first reply, and after the last upload.
_BEFORE, _AFTER = 0.05, 0.3
_CPU = torch.device("cpu")


def build_head(
    spec: OpenServerSpec, source: ModuleSource | None, device: torch.device = _CPU
) -> nn.Module:
    """The head at its start, which depends on the public seed alone.

    It is on the CPU. A user's own has been tried on `device`, where it is to train.
    """
    with seeded(spec.terms.plan.schedule.seed):
        if source is None:
            return NetworkHead(spec.head_width, spec.task.outputs, spec.head_hidden)
        head, outputs = build(source, spec.head_width, spec.task.outputs, "the head")
    if outputs != spec.task.outputs:
        raise InputError(
            f"the head must have {spec.task.outputs} outputs (one for each "
            f"class, or one for a regression), but it has {outputs} outputs"
        )
    if not trainable(head):
        raise InputError("the head has no trainable weights: give it parameters with requires_grad")
    try_head(head, spec, device)
    return head


def head_steps_due(plan: OpenPlan, client_steps: float) -> int:
    share = _BEFORE + (1 - _BEFORE - _AFTER) * client_steps / plan.schedule.steps
    return int(share * plan.head_steps)


class HeadTraining:
    """The weights change by released values only, so the log of releases rebuilds them."""

    def __init__(
        self,
        head: nn.Module,
        loss: Loss,
        spec: OpenServerSpec,
        releases: Releases,
        random: SecretRandom,
    ) -> None:
        self.step, plan = 0, spec.terms.plan
        self.gradients = row_gradients(head, loss)
        self._loss = loss
        self._plan = plan
        self._releases = releases
        self._random = random
        self._mechanism = GaussianMechanism(plan.head, random)
        self._weights = list(trainable(head).values())
        scale = 1.0 if isinstance(head, NetworkHead) else 3 * weight_scale(head)
        learning_rate = spec.head_learning_rate * scale
        self._optimiser = NormalisedSGD(self._weights, learning_rate, plan.head_steps, _MOMENTUM)
        self.estimator = method_class(spec.terms.method).head_estimator(head, plan.schedule.seed)

    def train_until(self, end: int, inputs: Tensor, targets: Tensor) -> None:
        """`inputs` and `targets` start with the training rows."""
        while self.step < end:
            noisy = self._releases.release(HEAD, self.step, lambda: self.noisy_sum(inputs, targets))
            self.advance(noisy)

    def advance(self, noisy: Tensor | None) -> None:
        """Apply the current step's release. A step that a crash lost has none."""
        if noisy is not None:
            noisy = noisy.to(self._weights[0].device)
            gradient = self.estimator.gradient(self.step, noisy) if self.estimator else [noisy]
            self._optimiser.step(self.step, gradient)
        self.step += 1

    def noisy_sum(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """One release. `NormalisedSGD` rescales it, so it needs no divisor."""
        sample = self._random.padded_sample(self._plan.schedule.rows, self._plan.head_sample_rate)
        rows, mask = (torch.from_numpy(part).to(inputs.device) for part in sample)
        inputs, targets = inputs.index_select(0, rows), targets.index_select(0, rows)
        if self.estimator is None:
            return self._mechanism.outer_sum(self.gradients.by_weights(inputs, targets, mask))
        outputs, differences = self.estimator.probe(self.step, inputs)
        slopes = (differences[:, 0] * self._loss.gradient(outputs, targets)).sum(1)
        return self._mechanism.sum((slopes * mask)[:, None])
