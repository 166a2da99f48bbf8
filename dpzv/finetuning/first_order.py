"""Adam, on plain gradients or on DP-SGD's."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from dpzv.finetuning.gradients import PrivateGradient
from dpzv.finetuning.recipe import Recipe
from dpzv.finetuning.subjects import Subject
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.zeroth.estimators import trainable


class FirstOrder:
    """A release is a whole gradient, too large to log. It waits in `.grad` until it is applied."""

    replays = False

    def __init__(
        self,
        subject: Subject,
        recipe: Recipe,
        clipping: Literal["ghost", "per-sample"],
        mechanism: GaussianMechanism,
    ) -> None:
        self._subject, self._recipe = subject, recipe
        self._weights = trainable(subject.module)
        self.clip = recipe.plan.noise.clip
        self._private = PrivateGradient(subject.module, clipping, mechanism) if self.clip else None
        self._adam = torch.optim.Adam(self._weights.values(), recipe.rate, fused=True)
        for weight in self._weights.values():  # made now, so that a checkpoint can load into them
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def rehearse(self) -> None:
        """Meet on made-up rows any failure, which would otherwise come after ε is charged.

        Two different rows show whether rows mix. The largest pass follows them, as it may follow
        another in training, when the float64 sums are held too.
        """
        if self._private is not None:
            passes = *self._subject.passes("probes", range(2)), self._subject.trial_pass()
            self._private.release(passes, 1.0)
            self._adam.zero_grad()

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        divisor = self._recipe.plan.divisor
        if self._private is not None:
            passes = self._subject.fixed_passes("train", rows)
            self._private.release((losses for _, losses in passes), divisor)
        else:
            for losses in self._subject.passes("train", rows):
                (losses().sum() / divisor).backward()
        return torch.zeros(0)

    def advance(self, step: int, released: Tensor) -> None:
        decay = 1.0 if self._recipe.constant else 1 - step / self._recipe.plan.steps
        self._adam.param_groups[0]["lr"] = self._recipe.rate * decay
        self._adam.step()
        self._adam.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{kind}.{name}": tensor
            for name, weight in self._weights.items()
            for kind, tensor in ({"weights": weight} | self._adam.state[weight]).items()
        }

    def restored(self, updates: int) -> None:
        """Adam's own count is in `state`."""
