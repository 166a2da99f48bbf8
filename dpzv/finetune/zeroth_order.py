"""MeZO (Malladi et al., arXiv 2305.17333) and DPZero (Zhang et al., arXiv 2310.09639)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpzv.finetune.head import CachedHead
from dpzv.finetune.recipe import Recipe
from dpzv.finetune.subjects import Subject
from dpzv.privacy.adaptive import AdaptiveClip
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.zeroth.descent import Descent
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator, trainable
from dpzv.zeroth.layered import LayeredDescent, LayeredEstimator

_MOMENTUM = 0.8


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
        drawn = Directions(f"finetune {plan.seed}".encode()), recipe.directions, smoothing
        self._layered = LayeredEstimator(self._weights, *drawn)
        self._dense: DenseEstimator | None = None
        self._descent: Descent | LayeredDescent
        if isinstance(subject, CachedHead):  # so small that all directions go in one product
            self._dense = DenseEstimator(subject.module, *drawn)
            self._descent = Descent(
                list(self._weights.values()), recipe.rate, plan.steps, _MOMENTUM
            )
        else:
            self._descent = LayeredDescent(self._layered, recipe.rate, plan.steps)
        self._clip: AdaptiveClip | None = None
        if recipe.adaptive:
            norms = self.slopes(plan.steps, "probes", range(probes)).norm(dim=1)
            start = norms.nan_to_num(0.0, 0.0).mean().clamp(min=1e-6).item()
            self._clip = AdaptiveClip(start, plan.noise.multiplier / plan.divisor)

    @property
    def clip(self) -> float | None:
        return self._recipe.plan.noise.clip if self._clip is None else self._clip.norm.item()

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
        """[rows, K] on the CPU: (loss₊ − loss₋) / 2λ."""
        if not rows:
            return torch.zeros(0, self._recipe.directions)
        if self._dense is not None and isinstance(self._subject, CachedHead):
            return self._dense.probe(step, self._subject.inputs(part, rows))[1][:, :, 0].cpu()
        passes = self._subject.passes(part, rows)
        return torch.cat([self._layered.probe(step, losses)[1].cpu() for losses in passes])
