"""The game against the private head. The auditor sees the head's releases, and no reply.

The accounting holds whatever the cache contains at each step, so the auditor rewrites the canaries'
embeddings before every one: large, random, and on the border between the two labels, where the
gradients for heads and tails are opposite. All other rows sit at 0 with one label, and fall silent.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.audits.canaries import Game, clip_scales, side_targets
from dpzv.audits.watching import StagedRun
from dpzv.models.heads import row_gradients
from dpzv.models.task import Loss
from dpzv.privacy.clipping import Factors
from dpzv.vertical.open.cache import BOUND
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.spec import HEAD, ServerSpec
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator

# More would drown each other in the few sums that a head releases.
_CANARIES, _CANARIES_IN_A_SCALAR = 1000, 200
_AMPLITUDE = 15.0  # of an embedding, so that a gradient is far beyond the clip
_NEWTON_STEPS = 3
_SMOOTHING = 1e-3


def _obstacle(setup: ServerSpec) -> str | None:
    plan = setup.terms.plan
    if plan.label_epsilon is not None:
        return (
            f'method "{setup.terms.method}" adds no noise to the head: it sees only the randomised '
            "labels, which the audit of the replies tests"
        )
    if plan.replies.multiplier and not plan.head.multiplier:
        return "head.private is false, so nothing is claimed of the head"
    return None


def _canaries(setup: ServerSpec) -> int:
    scalar = method_class(setup.terms.method).zeroth_order_head
    return min(_CANARIES_IN_A_SCALAR if scalar else _CANARIES, setup.terms.counts.train)


def _others(count: int) -> NDArray[np.bool_]:
    return np.ones(count, bool)


class _Auditor:
    def __init__(self, run: StagedRun, canaries: int) -> None:
        setup, self._trainer = run.setup, run.trainer
        self._plan, self._own = setup.terms.plan, setup.own_features
        self._head, device = run.trainer.head, run.trainer.cache.values.device
        self._loss = Loss(setup.task, device)
        self._gradients = row_gradients(self._head, self._loss)
        self._sides = side_targets(setup.task, device)
        self._random = torch.Generator().manual_seed(self._plan.schedule.seed)
        self._estimator = None
        if method_class(setup.terms.method).zeroth_order_head:
            directions = Directions(f"head {self._plan.schedule.seed}".encode())
            self._estimator = DenseEstimator(self._head, directions, 1, _SMOOTHING)
        self.scores = torch.zeros(canaries, dtype=torch.float64, device=device)

    def step(self, step: int) -> None:
        trainer, plan = self._trainer, self._plan
        inputs = self._on_the_border()
        for name, columns in trainer.cache.columns.items():
            trainer.cache.store(name, 0, inputs[:, columns])
        tails, heads = (self._clipped(step, inputs, side) for side in self._sides)
        other = self._clipped(step, torch.zeros_like(inputs[:1]), self._sides[1])
        others, rate = plan.schedule.rows - len(inputs), plan.head_sample_rate
        expected = rate * ((_total(tails) + _total(heads)) / 2 + others * _total(other))
        # Unknown coins and the unseen sample add to the mechanism's own noise.
        spread = (_squares(tails).sum() + _squares(heads).sum()) / 2
        spread += others * (1 - rate) * _squares(other).sum()
        variance = plan.head.std**2 + rate * spread / len(expected)

        trainer.head_training.train_until(step + 1, trainer.cache.values, trainer.targets)
        released = trainer.releases.recall(HEAD, step)
        assert released is not None
        surprise = released.to(inputs.device) - expected
        evidence = (_along(heads, surprise) - _along(tails, surprise)) / variance
        self.scores += evidence.nan_to_num_(0, 0, 0)

    def _on_the_border(self) -> Tensor:
        """[canaries, inputs], where the head is undecided between tails and heads."""
        shape = len(self.scores), self._trainer.cache.values.shape[1]
        inputs = torch.randn(shape, generator=self._random).to(self.scores.device) * _AMPLITUDE
        inputs[:, : self._own] = 0
        for _ in range(_NEWTON_STEPS):
            with torch.enable_grad():
                outputs = self._head(inputs.requires_grad_())
                lean = outputs[:, 0] - outputs[:, 1] if outputs.shape[1] > 1 else outputs[:, 0]
                (slope,) = torch.autograd.grad(lean.sum(), inputs, materialize_grads=True)
            slope[:, : self._own] = 0
            move = slope * (lean.detach() / slope.square().sum(1))[:, None]
            inputs = (inputs.detach() - move.nan_to_num_(0, 0, 0)).clamp_(-BOUND, BOUND)
        return inputs

    def _clipped(self, step: int, inputs: Tensor, side: Tensor) -> list[Factors]:
        """Each row's share of the release if it is sampled, as factors of outer products."""
        targets = side.expand(len(inputs))
        ones = torch.ones(len(inputs), dtype=torch.bool, device=inputs.device)
        if self._estimator is None:
            chunks = zip(*self._gradients.by_weights(inputs, targets, ones), strict=True)
            joined = (map(torch.cat, zip(*parts, strict=True)) for parts in chunks)
            layers = [(left.float(), right) for left, right in joined]
        else:
            outputs, differences = self._estimator.probe(step, inputs)
            slopes = (differences[:, 0] * self._loss.gradient(outputs, targets)).sum(1)
            layers = [(ones[:, None].float(), slopes[:, None])]
        scales = clip_scales(_squares(layers).sqrt(), self._plan.head.clip)
        return [(left * scales[:, None], right) for left, right in layers]


def _total(layers: list[Factors]) -> Tensor:
    """[weights]: the sum over rows."""
    return torch.cat([(left.T @ right).flatten() for left, right in layers])


def _along(layers: list[Factors], vector: Tensor) -> Tensor:
    """[rows]: each row's inner product with `vector` [weights]."""
    parts = vector.split([left.shape[1] * right.shape[1] for left, right in layers])
    products = [
        (left @ part.view(left.shape[1], right.shape[1]) * right).sum(1)
        for (left, right), part in zip(layers, parts, strict=True)
    ]
    return torch.stack(products).sum(0)


def _squares(layers: list[Factors]) -> Tensor:
    """[rows]: each row's squared norm."""
    parts = [left.square().sum(1) * right.square().sum(1) for left, right in layers]
    return torch.stack(parts).sum(0)


def _play(run: StagedRun, canaries: int) -> Tensor:
    auditor = _Auditor(run, canaries)
    for step in range(run.setup.terms.plan.head_steps):
        auditor.step(step)
    return auditor.scores.cpu()


GAME = Game(_obstacle, _canaries, _others, _play)
