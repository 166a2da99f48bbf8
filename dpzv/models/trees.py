"""Boosted trees for the refit head. They find thresholds that a network smooths over.

The trees are oblivious: all nodes of one level ask the same question, so a tree is a few
comparisons and one look-up, and it is stored as plain tensors.
"""

import torch
from torch import Tensor, nn

from dpzv.models.task import Loss

_TREES, _DEPTH = 80, 4
_LEARNING_RATE = 0.2
_PENALTY = 10.0  # on a leaf's value, in units of the rows' curvature
_MOST_BINS, _MOST_SPLITS = 64, 768


class Trees(nn.Module):
    """The folds share their questions, and each has its own leaves. It gives one logit or value."""

    columns: Tensor  # [trees, depth]
    thresholds: Tensor
    leaves: Tensor  # [folds, trees × 2^depth]

    def __init__(self, folds: int, outputs: int, trees: int = _TREES, depth: int = _DEPTH) -> None:
        super().__init__()
        self.layout = {"folds": folds, "outputs": outputs, "trees": trees, "depth": depth}
        self.register_buffer("columns", torch.zeros(trees, depth, dtype=torch.int64))
        self.register_buffer("thresholds", torch.zeros(trees, depth))
        self.register_buffer("leaves", torch.zeros(folds, trees << depth))

    def forward(self, inputs: Tensor) -> Tensor:
        """[rows, width] to [folds, rows, outputs]."""
        trees, depth = self.columns.shape
        places = torch.arange(trees, device=inputs.device).expand(len(inputs), -1)
        for level in range(depth):
            places = 2 * places + (inputs[:, self.columns[:, level]] > self.thresholds[:, level])
        return self.as_outputs(self.leaves[:, places].sum(2))

    def as_outputs(self, values: Tensor) -> Tensor:
        if self.layout["outputs"] == 1:
            return values[..., None]
        return torch.stack([-values / 2, values / 2], dim=-1)


@torch.no_grad()
def fit_trees(inputs: Tensor, targets: Tensor, weights: Tensor, loss: Loss, outputs: int) -> Trees:
    """Newton boosting, for one or two `outputs`. `weights` [folds, rows] are 0 where held out."""
    model, (folds, rows) = Trees(len(weights), outputs).to(inputs.device), weights.shape
    columns, thresholds = _candidates(inputs)
    above = (inputs[:, columns] > thresholds).float()
    values, all_targets = torch.zeros_like(weights), targets.repeat(folds)
    for tree, leaves in enumerate(model.leaves.view(folds, _TREES, -1).unbind(1)):
        slopes = loss.gradient(model.as_outputs(values.flatten()), all_targets)[:, -1]
        curvature = (
            values.sigmoid() * (-values).sigmoid() if outputs == 2 else torch.ones_like(values)
        )
        moments = torch.stack([slopes.view(folds, rows), curvature]) * weights
        pooled, leaf = moments.mean(1, keepdim=True), targets.new_zeros(rows, dtype=torch.int64)
        for level in range(_DEPTH):
            by_leaf = pooled.new_zeros(2, 1 << level, rows).scatter_(
                1, leaf.expand(2, 1, -1), pooled
            )
            right = by_leaf @ above
            left = by_leaf.sum(2, keepdim=True) - right
            gains = right[0].square() / (right[1] + _PENALTY) + left[0].square() / (
                left[1] + _PENALTY
            )
            best = gains.sum(0).argmax()
            model.columns[tree, level], model.thresholds[tree, level] = (
                columns[best],
                thresholds[best],
            )
            leaf = 2 * leaf + above[:, best].long()
        sums = moments.new_zeros(2, folds, 1 << _DEPTH).index_add_(2, leaf, moments)
        leaves.copy_(-_LEARNING_RATE * sums[0] / (sums[1] + _PENALTY))
        values += leaves[:, leaf]
    return model


def quantile_knots(values: Tensor, bins: int) -> Tensor:
    """The ends of at most `bins` bins. A common value counts for little, to leave the rest some."""
    distinct: Tensor
    distinct, counts = values.unique(return_counts=True)
    bins = max(bins, 1)
    if len(distinct) <= bins + 1:
        return distinct
    mass = counts.double().clamp(max=len(values) / bins).cumsum(0)
    inner = torch.searchsorted(mass / mass[-1], torch.arange(1, bins).to(mass) / bins)
    knots: Tensor = torch.cat([distinct[:1], distinct[inner], distinct[-1:]]).unique()
    return knots


def _candidates(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The column and the threshold of each question that a tree may ask."""
    varied = sum(len(column.unique()) > 2 for column in inputs.T)
    bins = max(min(_MOST_BINS, _MOST_SPLITS // max(varied, 1)), 2)
    # A constant column keeps one, which parts no rows, so that there is always a question.
    cuts = [
        knots[: max(len(knots) - 1, 1)] for knots in (quantile_knots(c, bins) for c in inputs.T)
    ]
    columns = torch.cat(
        [torch.full_like(cut, at, dtype=torch.int64) for at, cut in enumerate(cuts)]
    )
    return columns, torch.cat(cuts)
