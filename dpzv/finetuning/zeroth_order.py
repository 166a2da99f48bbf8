"""MeZO (Malladi et al., arXiv 2305.17333) and DPZero (Zhang et al., arXiv 2310.09639)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpzv.finetuning.head import CachedHead
from dpzv.finetuning.layout import in_row_order
from dpzv.finetuning.recipe import Recipe
from dpzv.finetuning.subjects import Subject
from dpzv.privacy.adaptive import AdaptiveClip
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator, trainable
from dpzv.zeroth.layered import LayeredEstimator, LayeredSGD
from dpzv.zeroth.sgd import NormalisedSGD

_MOMENTUM = 0.8
_HEAD_SIGNS = 2**22  # the most that are drawn at once


class ZerothOrder:
    """A step releases K slopes, jointly clipped. The weights change by those alone."""

    replays = True

    def __init__(
        self,
        subject: Subject,
        recipe: Recipe,
        smoothing: float,
        mechanism: GaussianMechanism,
        probes: int,
    ) -> None:
        self._subject, self._recipe, self._mechanism = subject, recipe, mechanism
        plan, self._weights = recipe.plan, trainable(subject.module)
        # The guarantee holds for any directions, so they may come from the public seed.
        self._directions, self._smoothing = Directions(f"finetune {plan.seed}".encode()), smoothing
        drawn = self._directions, recipe.directions, smoothing
        self._layered = LayeredEstimator(self._weights, *drawn)
        self._dense: DenseEstimator | None = None
        self._descent: NormalisedSGD | LayeredSGD
        if isinstance(subject, CachedHead):  # so small that all directions go in one product
            self._dense = DenseEstimator(subject.module, *drawn)
            self._descent = NormalisedSGD(
                list(self._weights.values()), recipe.rate, plan.steps, _MOMENTUM
            )
        else:
            self._descent = LayeredSGD(self._layered, recipe.rate, plan.steps)
        self._clip: AdaptiveClip | None = None
        if recipe.adaptive:
            norms = self.slopes(plan.steps, "probes", range(probes)).norm(dim=1)
            start = norms.nan_to_num(0.0, 0.0).mean().clamp(min=1e-6).item()
            self._clip = AdaptiveClip(start, plan.noise.multiplier / plan.divisor)

    @property
    def clip(self) -> float | None:
        return self._recipe.plan.noise.clip if self._clip is None else self._clip.norm.item()

    def rehearse(self) -> None:
        """Meet on made-up rows any failure, which would otherwise come after ε is charged."""
        one = LayeredEstimator(self._weights, self._directions, 1, self._smoothing)
        one.probe(self._recipe.plan.steps, self._subject.trial_pass())

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        slopes = self.slopes(step, "train", rows)
        bounded = slopes if self._clip is None else self._clip.rows(slopes)
        return self._mechanism.sum(bounded) / self._recipe.plan.divisor

    def advance(self, step: int, released: Tensor) -> None:
        unit = 1.0 if self._clip is None else self._clip.norm.item()
        slopes = released if self._clip is None else self._clip.read(released)
        if self._recipe.constant:
            self._layered.move(step, slopes * (unit * self._recipe.rate / len(slopes)))
        elif self._dense is None:
            self._descent.step(step, [slopes])
        else:
            device = next(iter(self._weights.values())).device
            self._descent.step(step, self._dense.gradient(step, slopes.to(device)))

    def state(self) -> dict[str, Tensor]:
        state = {f"weights.{name}": weight.detach() for name, weight in self._weights.items()}
        state |= {f"descent.{name}": value for name, value in self._descent.state.items()}
        return state if self._clip is None else state | {"clip": self._clip.norm}

    def restored(self, updates: int) -> None:
        self._descent.count = updates

    def slopes(self, step: int, part: str, rows: Sequence[int]) -> Tensor:
        """[rows, K] on the CPU: (loss₊ − loss₋) / 2λ. Rows that are clipped keep their order."""
        if not rows:
            return torch.zeros(0, self._recipe.directions)
        subject = self._subject
        if isinstance(subject, CachedHead):
            return self._head_slopes(subject, step, part, rows)
        if part != "train" or not self._recipe.plan.noise.clip:
            packed = subject.passes(part, rows)
            return torch.cat([self._layered.probe(step, losses)[1].cpu() for losses in packed])
        groups, slopes = [], []
        for group, losses in subject.fixed_passes(part, rows):
            groups.append(group)
            slopes.append(self._layered.probe(step, losses)[1].cpu())
        return in_row_order(torch.cat(slopes), groups)

    def _head_slopes(self, head: CachedHead, step: int, part: str, rows: Sequence[int]) -> Tensor:
        ((name, weight),) = self._weights.items()
        groups, blocks = zip(*head.blocks(part, rows), strict=True)
        count, chunk = self._recipe.directions, max(_HEAD_SIGNS // weight.numel(), 1)
        columns = []
        for first in range(0, count, chunk):
            some = min(chunk, count - first)
            signs = self._directions.signs(name, step, first, some, weight.numel(), weight.device)
            signs = signs.reshape(some, *weight.shape)
            slopes = [head.module.slopes(block, signs, self._smoothing) for block in blocks]
            columns.append(in_row_order(torch.cat(slopes), groups))
        return torch.cat(columns, dim=1)
