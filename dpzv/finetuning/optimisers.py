"""A step's release, and the update that follows from it.

Zeroth order is MeZO (Malladi et al., arXiv 2305.17333) and DPZero (Zhang et al., arXiv 2310.09639).
First order is Adam, on plain gradients or on DP-SGD's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import torch
from torch import Tensor

from dpzv.finetuning.batching import position_key
from dpzv.finetuning.gradients import PrivateGradient
from dpzv.finetuning.gradients.clipping import Part, WithoutCrossTerms
from dpzv.finetuning.last_layer import Offset
from dpzv.finetuning.plan import Hyperparameters, LastLayer
from dpzv.finetuning.trainables import Splits, Trainable
from dpzv.privacy.adaptive import AdaptiveClip
from dpzv.privacy.clipping import clip_rows
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator
from dpzv.zeroth.layered import LayeredEstimator, LayeredSGD
from dpzv.zeroth.sgd import NormalisedSGD

_MOMENTUM = 0.8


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


@dataclass
class SlopeGroup:
    """Some of a step's directions, with their own clip norm and update."""

    count: int
    size: float  # of a row's part of the release, where the whole has at most 1
    move: Callable[[int, Tensor], None]  # by a step's mean slopes
    sgd: NormalisedSGD | LayeredSGD
    clip: AdaptiveClip | None = None

    @property
    def unit(self) -> float:
        return 1.0 if self.clip is None else self.clip.norm.item()


class ZerothOrderOptimiser:
    """A step releases slopes, jointly clipped. The weights change by those alone.

    The offset's slopes come first, if there is one. They cost no pass, and are far smaller than
    the model's, so each of the two groups is first clipped to its own share.
    """

    replays = True

    def __init__(
        self,
        trainable: Trainable,
        splits: Splits,
        hyperparameters: Hyperparameters,
        smoothing: float,
        mechanism: GaussianMechanism,
    ) -> None:
        self._trainable, self._splits, self._mechanism = trainable, splits, mechanism
        self._hyperparameters = hyperparameters
        self._plan = plan = hyperparameters.plan
        # The guarantee holds for any directions, so they may come from the public seed.
        self._directions, self._smoothing = Directions(f"finetune {plan.seed}".encode()), smoothing
        self._layered = self._estimator(hyperparameters.directions)
        last_layer = hyperparameters.last_layer
        self.groups = [self._offset_group(trainable.offset, last_layer)] if trainable.offset else []
        if trainable.model_weights:
            self.groups.append(self._model_group(1 - last_layer.share if last_layer else 1.0))
        if hyperparameters.adaptive_clipping:
            public = self.slopes(plan.steps, "probes", range(len(splits["probes"])))
            for group, slopes in zip(self.groups, public, strict=True):
                start = slopes.norm(dim=1).nan_to_num(0.0, 0.0).mean().clamp(min=1e-6).item()
                group.clip = AdaptiveClip(start, plan.noise.multiplier / plan.divisor / group.size)

    @property
    def clip(self) -> float | None:
        return self.groups[-1].unit if self.groups[-1].clip else self._plan.noise.clip

    def trial_step(self) -> None:
        """Meet on made-up rows any failure, which would otherwise come after ε is charged."""
        self._estimator(1).probe(self._plan.steps, self._trainable.trial_pass())

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        parts = []
        for group, slopes in zip(self.groups, self.slopes(step, "train", rows), strict=True):
            if group.clip is not None:
                slopes = group.clip.rows(slopes)
            elif group.size < 1:
                slopes = clip_rows(slopes, self._plan.noise.clip)
            parts.append(slopes * group.size)
        return self._mechanism.sum(torch.cat(parts, dim=1)) / self._plan.divisor

    def apply(self, step: int, released: Tensor) -> None:
        parts = released.split([group.count + bool(group.clip) for group in self.groups])
        for group, part in zip(self.groups, parts, strict=True):
            unit, mean = group.unit, part / group.size
            slopes = mean if group.clip is None else group.clip.read(mean)
            if self._hyperparameters.constant_learning_rate and group is self.groups[-1]:
                rate = unit * self._hyperparameters.learning_rate / len(slopes)
                self._layered.move(step, slopes * rate)
            else:
                group.move(step, slopes)

    def state(self) -> dict[str, Tensor]:
        state = {f"weights.{name}": w.detach() for name, w in self._trainable.weights.items()}
        for prefix, group in zip(("", "offset."), reversed(self.groups), strict=False):
            state |= {f"{prefix}descent.{name}": value for name, value in group.sgd.state.items()}
            state |= {f"{prefix}clip": group.clip.norm} if group.clip else {}
        return state

    def restored(self, updates: int) -> None:
        for group in self.groups:
            group.sgd.count = updates

    def slopes(self, step: int, split: str, rows: Sequence[int]) -> list[Tensor]:
        """For each group, [rows, its directions] on the CPU: (loss₊ − loss₋) / 2λ."""
        if not rows:
            return [torch.zeros(0, group.count) for group in self.groups]
        trainable, fixed = self._trainable, split == "train" and bool(self._plan.noise.clip)
        own, inputs = trainable.probe(split, rows, partial(self._layered.probe, step), fixed)
        found = [own] if trainable.model_weights else []
        if trainable.offset is None:
            return found
        keys = [position_key(self._splits[split][row]) for row in rows]
        drawn = self._directions, step, self.groups[0].count, self._smoothing
        return [trainable.offset.slopes(inputs, keys, *drawn), *found]

    def _estimator(self, count: int) -> LayeredEstimator:
        weights = self._trainable.model_weights or self._trainable.weights
        return LayeredEstimator(weights, self._directions, count, self._smoothing)

    def _offset_group(self, offset: Offset, beside: LastLayer | None) -> SlopeGroup:
        """It is so small that all its directions go in one product."""
        own, weight = beside or self._hyperparameters, offset.linear.weight
        dense = DenseEstimator(offset, self._directions, own.directions, self._smoothing)
        sgd = NormalisedSGD([weight], own.learning_rate, self._plan.steps, _MOMENTUM)

        def move(step: int, slopes: Tensor) -> None:
            sgd.step(step, dense.gradient(step, slopes.to(weight)))

        return SlopeGroup(own.directions, math.sqrt(beside.share) if beside else 1.0, move, sgd)

    def _model_group(self, share: float) -> SlopeGroup:
        sgd = LayeredSGD(self._layered, self._hyperparameters.learning_rate, self._plan.steps)
        count = self._hyperparameters.directions
        return SlopeGroup(count, math.sqrt(share), lambda step, mean: sgd.step(step, [mean]), sgd)


class FirstOrderOptimiser:
    """A release is a whole gradient, too large to log. It waits in `.grad` until it is applied."""

    replays = False

    def __init__(
        self,
        trainable: Trainable,
        hyperparameters: Hyperparameters,
        clipping: Literal["ghost", "per-sample"],
        mechanism: GaussianMechanism,
        cross_terms: bool = True,
    ) -> None:
        self._trainable, self._hyperparameters = trainable, hyperparameters
        self._weights, self._plan = trainable.weights, hyperparameters.plan
        self.clip = hyperparameters.plan.noise.clip
        groups = [{"params": list(self._weights.values()), "lr": hyperparameters.learning_rate}]
        self.parts: list[Part] = []
        if (last_layer := hyperparameters.last_layer) and trainable.offset:
            model, offset = [*trainable.model_weights.values()], [trainable.offset.linear.weight]
            groups = [
                {"params": model, "lr": hyperparameters.learning_rate},
                {"params": offset, "lr": last_layer.learning_rate},
            ]
            shares = (model, 1 - last_layer.share), (offset, last_layer.share)
            self.parts = [Part(its, (self.clip or 1.0) * math.sqrt(share)) for its, share in shares]
        self.unsound = None if cross_terms or not self.clip else WithoutCrossTerms(self.clip)
        self._private = (
            PrivateGradient(trainable.module, self.unsound or clipping, mechanism, self.parts)
            if self.clip
            else None
        )
        self._adam = torch.optim.Adam(groups, fused=True)
        self._rates = [group["lr"] for group in self._adam.param_groups]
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
        if self.unsound is not None:
            self.unsound.tally.zero_()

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
        for index, (group, rate) in enumerate(
            zip(self._adam.param_groups, self._rates, strict=True)
        ):
            constant = self._hyperparameters.constant_learning_rate and not index
            group["lr"] = rate if constant else rate * (1 - step / self._plan.steps)
        self._adam.step()
        self._adam.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return ({"excess": self.unsound.tally} if self.unsound else {}) | {
            f"{kind}.{name}": tensor
            for name, weight in self._weights.items()
            for kind, tensor in ({"weights": weight} | self._adam.state[weight]).items()
        }

    def restored(self, updates: int) -> None:
        """Adam's own count is in `state`."""
