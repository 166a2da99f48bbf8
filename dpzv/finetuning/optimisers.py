"""A step's release, and the update that follows from it.

Zeroth order is MeZO (Malladi et al., arXiv 2305.17333) and DPZero (Zhang et al., arXiv 2310.09639).
First order is Adam, on plain gradients or on DP-SGD's.
"""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from dpzv.finetuning.batching import in_row_order
from dpzv.finetuning.gradients import PrivateGradient
from dpzv.finetuning.plan import Hyperparameters
from dpzv.finetuning.trainables import CachedHead, Trainable
from dpzv.privacy.adaptive import AdaptiveClip
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator
from dpzv.zeroth.layered import LayeredEstimator, LayeredSGD
from dpzv.zeroth.sgd import NormalisedSGD

_MOMENTUM = 0.8
_HEAD_SIGNS = 2**22  # the most that are drawn at once


class Optimiser(Protocol):
    replays: bool  # whether a logged release is enough to take its step again

    @property
    def clip(self) -> float | None: ...

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        """The only call that sees training rows. With a clip, it ends in the plan's mechanism."""

    def apply(self, step: int, released: Tensor) -> None: ...

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds. Loading writes into these tensors."""

    def restored(self, updates: int) -> None: ...


class ZerothOrderOptimiser:
    """A step releases K slopes, jointly clipped. The weights change by those alone."""

    replays = True

    def __init__(
        self,
        trainable: Trainable,
        hyperparameters: Hyperparameters,
        smoothing: float,
        mechanism: GaussianMechanism,
        probes: int,
    ) -> None:
        self._trainable, self._weights, self._mechanism = trainable, trainable.weights, mechanism
        self._hyperparameters = hyperparameters
        self._plan = plan = hyperparameters.plan
        # The guarantee holds for any directions, so they may come from the public seed.
        self._directions, self._smoothing = Directions(f"finetune {plan.seed}".encode()), smoothing
        drawn = self._directions, hyperparameters.directions, smoothing
        self._layered = LayeredEstimator(self._weights, *drawn)
        self._dense: DenseEstimator | None = None
        self._sgd: NormalisedSGD | LayeredSGD
        if isinstance(trainable, CachedHead):  # so small that all directions go in one product
            self._dense = DenseEstimator(trainable.module, *drawn)
            self._sgd = NormalisedSGD(
                list(self._weights.values()), hyperparameters.learning_rate, plan.steps, _MOMENTUM
            )
        else:
            self._sgd = LayeredSGD(self._layered, hyperparameters.learning_rate, plan.steps)
        self._clip: AdaptiveClip | None = None
        if hyperparameters.adaptive_clipping:
            norms = self.slopes(plan.steps, "probes", range(probes)).norm(dim=1)
            start = norms.nan_to_num(0.0, 0.0).mean().clamp(min=1e-6).item()
            self._clip = AdaptiveClip(start, plan.noise.multiplier / plan.divisor)

    @property
    def clip(self) -> float | None:
        return self._plan.noise.clip if self._clip is None else self._clip.norm.item()

    def trial_step(self) -> None:
        """Meet on made-up rows any failure, which would otherwise come after ε is charged."""
        one = LayeredEstimator(self._weights, self._directions, 1, self._smoothing)
        one.probe(self._plan.steps, self._trainable.trial_pass())

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        slopes = self.slopes(step, "train", rows)
        bounded = slopes if self._clip is None else self._clip.rows(slopes)
        return self._mechanism.sum(bounded) / self._plan.divisor

    def apply(self, step: int, released: Tensor) -> None:
        unit = 1.0 if self._clip is None else self._clip.norm.item()
        slopes = released if self._clip is None else self._clip.read(released)
        if self._hyperparameters.constant_learning_rate:
            self._layered.move(
                step, slopes * (unit * self._hyperparameters.learning_rate / len(slopes))
            )
        elif self._dense is None:
            self._sgd.step(step, [slopes])
        else:
            device = next(iter(self._weights.values())).device
            self._sgd.step(step, self._dense.gradient(step, slopes.to(device)))

    def state(self) -> dict[str, Tensor]:
        state = {f"weights.{name}": weight.detach() for name, weight in self._weights.items()}
        state |= {f"descent.{name}": value for name, value in self._sgd.state.items()}
        return state if self._clip is None else state | {"clip": self._clip.norm}

    def restored(self, updates: int) -> None:
        self._sgd.count = updates

    def slopes(self, step: int, split: str, rows: Sequence[int]) -> Tensor:
        """[rows, K] on the CPU: (loss₊ − loss₋) / 2λ. Rows that are clipped keep their order."""
        if not rows:
            return torch.zeros(0, self._hyperparameters.directions)
        trainable = self._trainable
        if isinstance(trainable, CachedHead):
            return self._head_slopes(trainable, step, split, rows)
        if split != "train" or not self._plan.noise.clip:
            packed = trainable.passes(split, rows)
            return torch.cat([self._layered.probe(step, losses)[1].cpu() for losses in packed])
        groups, slopes = [], []
        for group, losses in trainable.fixed_passes(split, rows):
            groups.append(group)
            slopes.append(self._layered.probe(step, losses)[1].cpu())
        return in_row_order(torch.cat(slopes), groups)

    def _head_slopes(self, head: CachedHead, step: int, split: str, rows: Sequence[int]) -> Tensor:
        ((name, weight),) = self._weights.items()
        groups, blocks = zip(*head.blocks(split, rows), strict=True)
        count, chunk = self._hyperparameters.directions, max(_HEAD_SIGNS // weight.numel(), 1)
        columns = []
        for first in range(0, count, chunk):
            some = min(chunk, count - first)
            signs = self._directions.signs(name, step, first, some, weight.numel(), weight.device)
            signs = signs.reshape(some, *weight.shape)
            slopes = [head.module.slopes(block, signs, self._smoothing) for block in blocks]
            columns.append(in_row_order(torch.cat(slopes), groups))
        return torch.cat(columns, dim=1)


class FirstOrderOptimiser:
    """A release is a whole gradient, too large to log. It waits in `.grad` until it is applied."""

    replays = False

    def __init__(
        self,
        trainable: Trainable,
        hyperparameters: Hyperparameters,
        clipping: Literal["ghost", "per-sample"],
        mechanism: GaussianMechanism,
    ) -> None:
        self._trainable, self._hyperparameters = trainable, hyperparameters
        self._weights, self._plan = trainable.weights, hyperparameters.plan
        self.clip = hyperparameters.plan.noise.clip
        self._private = (
            PrivateGradient(trainable.module, clipping, mechanism) if self.clip else None
        )
        self._adam = torch.optim.Adam(
            self._weights.values(), hyperparameters.learning_rate, fused=True
        )
        for weight in self._weights.values():  # made now, so that a checkpoint can load into them
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def trial_step(self) -> None:
        """Meet on made-up rows any failure, which would otherwise come after ε is charged.

        Two different rows show whether rows mix. The largest pass follows them, as it may follow
        another in training, when the float64 sums are held too.
        """
        if self._private is not None:
            passes = *self._trainable.passes("probes", range(2)), self._trainable.trial_pass()
            self._private.release(passes, 1.0)
            self._adam.zero_grad()

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        divisor = self._plan.divisor
        if self._private is not None:
            passes = self._trainable.fixed_passes("train", rows)
            self._private.release((losses for _, losses in passes), divisor)
        else:
            for losses in self._trainable.passes("train", rows):
                (losses().sum() / divisor).backward()
        return torch.zeros(0)

    def apply(self, step: int, released: Tensor) -> None:
        constant = self._hyperparameters.constant_learning_rate
        decay = 1.0 if constant else 1 - step / self._plan.steps
        self._adam.param_groups[0]["lr"] = self._hyperparameters.learning_rate * decay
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
